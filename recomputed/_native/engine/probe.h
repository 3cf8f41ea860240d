// Watches one call of opaque code for what would make a replay unsafe.
//
// Its ops show collectives and most writes. An *examination* also looks for kernels: bytes that change with
// no op to account for it. That costs a checksum for each tensor, and a wait for the device.
#pragma once

#include <set>

#include "checksum.h"
#include "log.h"
#include "op.h"

namespace recomputed {

class Probe : public Counted {
 public:
  Probe(const Device& device, Tensors arguments) : device_(device) {
    for (size_t position = 0; position < arguments.size(); ++position) {
      if (!is_here(arguments[position])) continue;
      Seen& seen = seen_[arguments[position].storage()];
      // A slice may be part of a whole dataset.
      const Geometry view = Geometry::of(arguments[position]);
      const bool is_slice =
          seen.positions.empty() && 2 * view.nbytes() < size_of(arguments[position].storage());
      seen.view = is_slice ? std::optional(view) : std::nullopt;
      seen.positions.push_back(position);
    }
  }

  bool has_kernels = false;
  // The positions of the arguments that it has written.
  std::set<int64_t> written;
  // Whether one of its ops is running. What that op's kernel does is the op's own business.
  bool is_inside_op = false;

  bool was_given(const Storage& storage) { return seen_.find(storage) && !seen_[storage].positions.empty(); }
  // Whether its ops have read it, though it was not given it and has not made it.
  bool has_found(const Storage& storage) { return seen_.find(storage) && seen_[storage].is_found; }

  // Call it before the code runs.
  void examine(bool follows_results) {
    follows_results_ = follows_results;
    for (const Storage& storage : storages_where([](const Seen& seen) { return !seen.positions.empty(); }))
      take_checksum(storage);
  }

  // Call it when the code has returned.
  void finish(Tensors returned) {
    for (const Storage& storage : storages_where([](const Seen& seen) { return seen.checksum.has_value(); }))
      compare(storage);
    for (size_t i : Checksum::mismatches(device_, pairs_)) {
      has_kernels = true;
      written.insert(positions_of_pairs_[i].begin(), positions_of_pairs_[i].end());
    }
    // A kernel that hands back what it was given has worked in place, if only by adding zero.
    for (const Tensor& tensor : has_kernels ? returned : Tensors())
      if (const Seen* seen = seen_.find(storage_of(tensor)))
        written.insert(seen->positions.begin(), seen->positions.end());
  }

  void forbid(std::string obstacle) {
    if (obstacle_.empty()) obstacle_ = std::move(obstacle);
  }

  // Why the code must not be called again, or nothing. Functional code has no state, but allocates unseen.
  std::string obstacle(bool is_functional = false) {
    if (!obstacle_.empty() || is_functional) return obstacle_;
    return storages_where(&Seen::is_changed).empty() ? "" : "it writes a tensor that it was not given";
  }

  // `run` replaces the op's arguments, at the end of `stack`, by its results.
  template <class Run>
  void watch(const Op& op, Stack& stack, const Run& run) {
    const size_t first = stack.size() - op.argument_count;
    auto top = [&] { return c10::ArrayRef<c10::IValue>(stack).slice(first); };
    const bool is_switched_on = op.is_switched_on(top());
    Storages read, targets, made;
    for_each_tensor(top(), [&](const Tensor& tensor, Place place) {
      if (is_here(tensor)) read.push_back(tensor.storage());
      if (op.writes(is_switched_on) && std::ranges::count(op.written, place.argument) && storage_of(tensor))
        targets.push_back(tensor.storage());
    });
    for (const Storage& storage : read) seen_[storage].is_found |= seen_[storage].is_strange();
    if (op.is_view) return run();

    if (op.is_collective) obstacle_ = "it runs a collective, " + op.name();
    else if (op.is_stateful) forbid(op.name() + " has side effects");
    else if (!op.repeats_bits(device_.id, is_switched_on)) forbid(op.name() + " does not repeat its bits");
    for (const Storage& storage : read)
      if (follows_results_ && seen_[storage].checksum) compare(storage);
    {
      auto leave =
          c10::make_scope_exit([this, before = std::exchange(is_inside_op, true)] { is_inside_op = before; });
      run();
    }
    for_each_tensor(top(), [&](const Tensor& tensor, Place) {
      auto is_it = [&](const Storage& other) { return other.is_alias_of(storage_of(tensor)); };
      if (storage_of(tensor) && std::ranges::none_of(read, is_it) && std::ranges::none_of(targets, is_it))
        made.push_back(tensor.storage());
    });
    for (const Storage& storage : made) seen_[storage].is_made = true;
    for (const Storage& storage : targets) {
      Seen& seen = seen_[storage];
      written.insert(seen.positions.begin(), seen.positions.end());
      seen.is_changed |= seen.is_strange();
    }
    made.append(targets);
    for (const Storage& storage : made)
      if (follows_results_ && storage.device() == device_.id && !seen_[storage].is_changed)
        take_checksum(storage);
  }

 private:
  using Storages = c10::SmallVector<Storage, 4>;
  using Positions = c10::SmallVector<int64_t, 1>;

  struct Seen {
    // Those of the arguments that are on it.
    Positions positions;
    bool is_made = false, is_found = false, is_changed = false;
    std::optional<Checksum> checksum;
    std::optional<Geometry> view;
    bool is_strange() const { return positions.empty() && !is_made; }
  };

  bool is_here(const Tensor& tensor) const {
    return device_.has_plain_storage(tensor) && tensor.device() == device_.id && storage_of(tensor);
  }

  template <class Test>
  Storages storages_where(const Test& test) {
    Storages found;
    seen_.for_each([&](const Storage& storage, const Seen& seen) {
      if (std::invoke(test, seen)) found.push_back(storage);
    });
    return found;
  }

  void take_checksum(const Storage& storage) {
    const auto view = size_of(storage) ? seen_[storage].view : std::nullopt;
    Checksum checksum(device_, storage, view ? &*view : nullptr);
    seen_[storage].checksum = std::move(checksum);
  }

  void compare(const Storage& storage) {
    Checksum before = *seen_[storage].checksum;
    take_checksum(storage);
    pairs_.emplace_back(std::move(before), *seen_[storage].checksum);
    positions_of_pairs_.push_back(seen_[storage].positions);
  }

  const Device& device_;
  StorageMap<Seen> seen_;
  std::string obstacle_;
  bool follows_results_ = false;
  std::vector<Checksum::Pair> pairs_;
  std::vector<Positions> positions_of_pairs_;
};
}  // namespace recomputed
