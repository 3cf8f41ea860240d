// Storages for the modelled GPU, whose kernels touch no bytes. They take addresses, and no RAM.
//
// malloc would not do: the system refuses it a block that is larger than the RAM, and its header can make a
// whole huge page resident.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include "tensors.h"

namespace recomputed {

inline Storage unbacked_storage(size_t nbytes) {
  void* memory =
      mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(memory != MAP_FAILED, "The system has no addresses for ", nbytes,
              " more bytes. Lift `ulimit -v`.");
  auto data = c10::InefficientStdFunctionContext::makeDataPtr(
      memory, [nbytes](void* start) { munmap(start, nbytes); }, c10::kCPU);
  return Storage({}, nbytes, std::move(data), c10::GetDefaultCPUAllocator(), /*resizable=*/true);
}
}  // namespace recomputed
