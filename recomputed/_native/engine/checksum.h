// Checksums of tensors, taken on their device without a wait for it.
#pragma once

#include <ATen/ops/cat.h>

#include "device.h"

namespace recomputed {

class Checksum {
 public:
  using Pair = std::pair<Checksum, Checksum>;

  // Of all the bytes, or of those in `view`.
  Checksum(const Device& device, Storage storage, const Geometry* view = nullptr) {
    // Memory from DLPack can start anywhere, and a GPU faults on a word that is not aligned.
    if (reinterpret_cast<uintptr_t>(storage.data()) % 8) storage = device.copy(storage, 0, size_of(storage));
    int64_t start = view ? view->first_byte() : 0;
    const int64_t stop = view ? view->end_byte() : size_of(storage);
    auto add = [&](const Geometry& part, int64_t summed_dimensions) {
      at::DimVector dimensions(summed_dimensions);
      std::iota(dimensions.begin(), dimensions.end(), 0);
      parts_.push_back(device.launch([&] { return part.on(storage).sum(dimensions, false, part.dtype); }));
    };
    if (view && (stop - start > view->nbytes() || start % 8) && view->itemsize() <= 8) {
      constexpr std::array kIntegers{c10::kChar, c10::kShort, c10::kInt, c10::kLong};
      Geometry integers = *view;
      integers.dtype = kIntegers[std::countr_zero(static_cast<uint64_t>(view->itemsize()))];
      const int64_t rank = std::ssize(view->sizes);
      add(integers, rank > 1 ? rank - 1 : rank);
      return;
    }
    if (const int64_t blocks = (stop - start) / kBlockBytes; blocks > 1) {
      const int64_t rows = (stop - start) / (8 * kColumns * blocks);
      add({c10::kLong, {rows, blocks, kColumns}, {kColumns, rows * kColumns, 1}, start / 8}, 1);
      start += 8 * kColumns * blocks * rows;
    }
    const int64_t words = (stop - start) / 8, rest = (stop - start) % 8;
    // The rows overlap, so that the last one ends where the words do.
    const int64_t rows = std::max<int64_t>(words / kColumns, 1);
    if (words) add({c10::kLong, {rows, words - (rows - 1) * kColumns}, {kColumns, 1}, start / 8}, 1);
    if (rest) add({c10::kByte, {1, rest}, {0, 1}, stop - rest}, 1);
  }

  // The host waits for the device.
  bool equals(const Device& device, const Checksum& other) const {
    return device.launch([&] { return std::ranges::equal(parts_, other.parts_, &Tensor::equal); });
  }

  // The positions of the pairs that differ. If none does, the host waits for the device only once.
  static std::vector<size_t> mismatches(const Device& device, const std::vector<Pair>& pairs) {
    std::vector<Tensor> firsts, seconds;
    for (const auto& [first, second] : pairs) first.add_bytes_to(firsts), second.add_bytes_to(seconds);
    std::vector<size_t> found;
    if (!firsts.empty() && !seconds.empty() &&
        device.launch([&] { return at::cat(firsts).equal(at::cat(seconds)); }))
      return found;
    for (size_t i = 0; i < pairs.size(); ++i)
      if (!pairs[i].first.equals(device, pairs[i].second)) found.push_back(i);
    return found;
  }

 private:
  // So many columns are added up apart, so that a checksum changes when elements change places. It is a
  // multiple of a vector's length, and divides no usual width.
  static constexpr int64_t kColumns = 56;
  // Blocks are added up apart too, so that each thread reads a stretch of its own, not a part of every row.
  static constexpr int64_t kBlockBytes = 512 * 1024;

  void add_bytes_to(std::vector<Tensor>& list) const {
    for (const Tensor& part : parts_) list.push_back(Geometry::of_bytes(size_of(part)).on(part.storage()));
  }

  c10::SmallVector<Tensor, 2> parts_;
};
}  // namespace recomputed
