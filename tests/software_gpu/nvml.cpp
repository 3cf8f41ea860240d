// NVML counts the devices, and lists processes for the message of an `OutOfMemoryError`.
#include <cuda_runtime_api.h>

namespace {
// As `nvmlReturn_t` numbers them.
enum Status { kSuccess = 0, kNotSupported = 3 };

char handle;
}  // namespace

extern "C" {
int (*software_gpu_list_processes)() = [] { return int{kSuccess}; };

int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }
int nvmlDeviceGetCount_v2(int* count) { return cudaGetDeviceCount(count); }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { return *device = &handle, kSuccess; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  return *count = 0, software_gpu_list_processes();
}
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kSuccess; }
}
