// The few calls that torch makes to the driver: contexts, and the virtual memory behind expandable segments.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "machine.h"

using namespace software_gpu;

namespace {
struct Physical {
  size_t nbytes;
  int device;
};

template <class T, class Value>
CUresult answer(T* place, Value value) {
  *place = static_cast<T>(value);
  return CUDA_SUCCESS;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }
}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  // torch insists on finding many calls that it never makes, but makes the logging calls if it finds them.
  if (!*function && strncmp(name, "cuLogs", 6)) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return answer(text, cudaGetErrorString(static_cast<cudaError_t>(error)));
}
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return answer(value, 0); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, static_cast<void*>(&mutex)); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  Locked gpu;
  return *flags = 0, answer(is_active, gpu->has(device) && gpu->has_context[device]);
}

CUresult cuMemGetAllocationGranularity(size_t* nbytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return answer(nbytes, kGranule);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t nbytes, size_t, CUdeviceptr, unsigned long long) {
  *address = number(map(nullptr, nbytes, PROT_NONE));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t nbytes) {
  return munmap(reinterpret_cast<void*>(address), nbytes) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t nbytes, const CUmemAllocationProp* kind,
                     unsigned long long) {
  if (!Locked()->take(kind->location.id, nbytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  return answer(handle, number(new Physical{nbytes, kind->location.id}));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto* physical = reinterpret_cast<Physical*>(handle);
  Locked()->used_bytes[physical->device] -= physical->nbytes;
  delete physical;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t nbytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  if (!map(reinterpret_cast<void*>(address), nbytes, PROT_READ | PROT_WRITE)) return CUDA_ERROR_OUT_OF_MEMORY;
  Locked()->regions[address] = {address + nbytes, reinterpret_cast<Physical*>(handle)->device, false};
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

// Unlike `cudaFree`, it is not promised to wait.
CUresult cuMemUnmap(CUdeviceptr address, size_t nbytes) {
  Locked()->release("cuMemUnmap", reinterpret_cast<void*>(address), nbytes);
  map(reinterpret_cast<void*>(address), nbytes, PROT_NONE);
  return CUDA_SUCCESS;
}
}
