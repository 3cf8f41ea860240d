// The kinds of recipe: one op, one call of a custom Function, one region, and a packed slice.
#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/graph_task.h>

#include "op.h"
#include "values.h"

namespace recomputed {

// A tensor argument of a recipe: a view of one of its inputs. With no `value`, its bytes do not matter.
struct Operand {
  Place place;
  Value* value;
  Geometry geometry;
};
using Operands = c10::SmallVector<Operand, 2>;

// Calls that cost the same must go one after another, oldest first, and not as rounding interleaves them.
inline double in_order(double seconds, const Info& info) { return seconds * (1 + info.index * 1e-9); }

inline double share_of(const Value& value, const Recipe& recipe) {
  return static_cast<double>(value.nbytes()) / std::max<int64_t>(recipe.made_bytes, 1);
}

class OpRecipe : public Recipe {
 public:
  OpRecipe(const Op& op, Settings& settings)
      : Recipe(op.is_foreign, false),
        op(op),
        settings_(settings),
        setting_values_(settings.read(op.is_light)) {}

  const Op& op;
  // Where `operands` go, these have undefined tensors.
  c10::SmallVector<c10::IValue, 3> args;
  Operands operands;
  // The random numbers that it took, if any: a `Draw` of `_record/randomness.py`.
  py::object draw;

  static void put(std::span<c10::IValue> args, Place place, Tensor tensor) {
    c10::IValue& arg = args[place.argument];
    if (place.element < 0) {
      arg = std::move(tensor);
      return;
    }
    // A list is shared by all copies of the arguments.
    if (arg.use_count() > 1) arg = arg.toList().copy();
    arg.toList().set(place.element, std::move(tensor));
  }

  bool sets_global_random_state() const override { return draw && !op.seeded_handle; }
  bool suits_side_stream() const override { return op.is_light; }
  bool can_run_on_worker() const override {
    return Recipe::can_run_on_worker() && settings_.are(setting_values_, op.is_light);
  }

  // When its workspace does not fit, cuDNN takes another algorithm, and says nothing.
  bool may_change_kernel(const Device& device) const override { return op.is_tuned && device.id.is_cuda(); }

  bool is_comparable(const Value& value) const override {
    constexpr int64_t kSeedBytes = 16;
    return value.info->is_filled || !(op.is_attention && value.nbytes() <= kSeedBytes);
  }

  void replay(Workspace& workspace) override {
    auto results = run(workspace);
    deliver(workspace, results);
  }

 private:
  c10::SmallVector<Storage, 3> run(Workspace& workspace) const {
    auto storage_for = [&](const Operand& operand, bool is_written) {
      if (!operand.value) return workspace.device.allocate(operand.geometry.end_byte());
      return is_written ? workspace.take(*operand.value) : workspace.read(*operand.value);
    };
    const Storage target = op.is_in_place ? storage_for(operands[0], true) : Storage();
    Stack stack(args.begin(), args.end());
    for (const Operand& operand : operands) {
      const bool is_target = target && operand.value == operands[0].value;
      put(stack, operand.place, operand.geometry.on(is_target ? target : storage_for(operand, false)));
    }
    if (settings_.are(setting_values_, op.is_light)) call(workspace.device, stack);
    else within(settings_.python.attr("applied")(setting_values_), [&] { call(workspace.device, stack); });
    if (target) return {target};
    c10::SmallVector<Storage, 3> results;
    for_each_tensor(stack, [&](const Tensor& tensor, Place) { results.push_back(storage_of(tensor)); });
    return results;
  }

  void call(const Device& device, Stack& stack) const {
    auto launch = [&](const c10::OperatorHandle& handle) {
      // Some kernels make less when grad mode is off, such as no workspace for their backward.
      c10::AutoGradMode grad_mode(true);
      device.launch([&] { handle.callBoxed(stack); });
    };
    if (!draw) return launch(op.handle);
    const py::cpp_function with_generator([&](at::Generator generator) {
      if (!op.seeded_handle) return launch(op.handle);
      if (op.generator_position < 0) stack.emplace(stack.begin() + op.seeded_position);
      stack[op.seeded_position] = std::move(generator);
      launch(*op.seeded_handle);
    });
    draw.attr(op.seeded_handle ? NAME(repeat_privately) : NAME(repeat_in_place))(with_generator, op.python);
  }

  Settings& settings_;
  const py::object setting_values_;
};

// Calls a Function's `forward` again. `call` is a `FunctionCall` of `_record/function_call.py`.
class FunctionRecipe : public Recipe {
 public:
  explicit FunctionRecipe(py::object call) : Recipe(true, false), call_(std::move(call)) {}

  Operands operands;
  // The inputs that it writes.
  Values written;
  // By position, for the results that leave out some bytes of their storage.
  std::map<int64_t, Geometry> views;

  bool sets_global_random_state() const override { return is_true(call_.attr(NAME(draws))); }

  const Geometry* view_of(const Value& value) const override {
    const auto found = views.find(value.position());
    return found == views.end() ? nullptr : &found->second;
  }

  // What only its own backward reads shares one replay. Once that is here, each would cost another.
  double seconds_for(const Value& value) const override {
    return in_order(info->seconds * (value.uses() || is_due_ ? 1 : share_of(value, *this)), *info);
  }

  void replay(Workspace& workspace) override {
    is_due_ |= torch::autograd::get_current_graph_task_id() != -1;
    std::vector<Storage> results = run(workspace);
    deliver(workspace, results);
  }

 private:
  std::vector<Storage> run(Workspace& workspace) const {
    std::map<const Value*, Storage> copies;
    for (const auto& value : written)
      if (!copies.contains(value.get())) copies[value.get()] = workspace.take(*value);
    py::list tensors;
    for (const auto& [place, value, geometry] : operands)
      tensors.append(geometry.on(copies.contains(value) ? copies[value] : workspace.read(*value)));
    std::vector<Storage> results;
    for (py::handle result : call_.attr(NAME(replay))(tensors))
      results.push_back(storage_of(result.cast<Tensor>()));
    return results;
  }

  const py::object call_;
  bool is_due_ = false;
};

// Calls a region's function again. A position counts the tensors that the function saves.
class RegionRecipe : public Recipe {
 public:
  // `call` is a `Call` of `_checkpoint/call.py`.
  explicit RegionRecipe(py::object call) : Recipe(true, true), call_(std::move(call)) {}

  // Private copies of its inputs. Those that have none, such as weights, are in `kept`.
  Operands operands;
  std::vector<py::object> kept;
  // For the positions that are copies of an inner region's inputs, the first byte that was copied.
  std::map<int64_t, int64_t> copied_from;
  // Set when the region turns out to hold what must not run again.
  bool is_withdrawn = false;

  bool sets_global_random_state() const override { return true; }
  bool is_comparable(const Value&) const override { return is_automatic_; }

  int64_t nbytes() const override {
    int64_t total = 0;
    for (const auto& input : inputs) total += input->nbytes();
    return total;
  }

  // Dropped together, its tensors share one replay. Once backward is here, each would cost another.
  double seconds_for(const Value& value) const override {
    return in_order(info->seconds * (is_true(call_.attr(NAME(is_due))) ? 1 : share_of(value, *this)), *info);
  }

  void replay(Workspace& workspace) override {
    if (is_withdrawn) call_.attr("raise_withdrawn")();
    std::map<int64_t, Ref<Value>> wanted;
    int64_t last_needed = 0;
    for (const auto& value : outputs()) {
      if (!workspace.wants(*value)) continue;
      wanted[value->position()] = value;
      last_needed = std::max(last_needed, value->complete_at());
    }
    // Python may keep `receive` in a traceback, and so this must be empty by the end.
    auto pending = std::make_shared<decltype(wanted)>(std::move(wanted));
    auto forget = c10::make_scope_exit([&] { pending->clear(); });
    const py::cpp_function receive([this, pending, &workspace](int64_t position, const Tensor& tensor) {
      const auto entry = pending->extract(position);
      if (!entry || !workspace.wants(*entry.mapped())) return;
      const Device::Unobserved hidden(workspace.device);
      Storage storage = tensor.storage();
      if (const auto start = copied_from.find(position); start != copied_from.end())
        storage = workspace.device.copy(storage, start->second, entry.mapped()->nbytes());
      workspace.deliver(*entry.mapped(), std::move(storage));
    });
    call_.attr("replay_for_scheduler")(copy_inputs(workspace), receive, last_needed);
  }

 private:
  // The function may write them, and may save them, which makes them other values' storages.
  py::list copy_inputs(Workspace& workspace) const {
    std::map<const Value*, Storage> copies;
    for (const auto& input : inputs) copies[input.get()] = workspace.take(*input);
    const c10::InferenceMode normal_tensors(false);
    py::list list;
    for (const py::object& each : kept) list.append(each);
    for (const auto& [place, value, geometry] : operands) list[place.argument] = geometry.on(copies[value]);
    return list;
  }

  const py::object call_;
  const bool is_automatic_ = !call_.attr("code").is_none();
};

// Lets a small slice go through the link without the large storage that it is a view of. It puts the packed
// slice back at its own offset and strides, in a storage that is otherwise unwritten.
class SliceRecipe : public Recipe {
 public:
  SliceRecipe(const Ref<Value>& packed, Geometry geometry)
      : Recipe(false, false), geometry_(std::move(geometry)) {
    inputs = {packed};
    info = packed->info;
  }

  // The only elements of `value` that backward reads, if they are a quarter of it or less.
  static std::optional<Geometry> slice_of(const Value& value) {
    auto geometry = value.saves() && !value.claims() ? value.tracked()->geometry : std::nullopt;
    if (!geometry) return std::nullopt;
    // A broadcast reads each element many times, but it is stored once.
    for (size_t i = 0; i < geometry->sizes.size(); ++i)
      if (!geometry->strides[i]) geometry->sizes[i] = std::min<int64_t>(geometry->sizes[i], 1);
    return geometry->nbytes() && 4 * geometry->nbytes() <= value.nbytes() ? geometry : std::nullopt;
  }

  static Storage pack(const Device& device, const Storage& storage, const Geometry& geometry) {
    return device.launch(
        [&] { return Storage(geometry.on(storage).clone(c10::MemoryFormat::Contiguous).storage()); });
  }

  void replay(Workspace& workspace) override {
    const auto strides = c10::contiguous_strides(geometry_.sizes);
    const Geometry packed{geometry_.dtype, geometry_.sizes, {strides.begin(), strides.end()}, 0};
    std::array storage{workspace.device.allocate(made_bytes)};
    const Storage source = workspace.read(*inputs[0]);
    workspace.device.launch([&] { geometry_.on(storage[0]).copy_(packed.on(source)); });
    deliver(workspace, storage);
  }

 private:
  const Geometry geometry_;
};
}  // namespace recomputed
