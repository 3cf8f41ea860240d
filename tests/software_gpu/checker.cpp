// What the stand-in kernels and the tests call, and the verdict when the process ends.
#include <utility>

#include "machine.h"

using namespace software_gpu;

namespace {
constexpr int kRaceStatus = 66;
const pid_t first_process = getpid();

__attribute__((destructor)) void fail_if_raced() {
  if (!machine || machine->races.empty() || getpid() != first_process) return;
  fprintf(stderr, "software GPU: %zu kinds of race were found\n", machine->races.size());
  fflush(nullptr);
  _exit(kRaceStatus);
}
}  // namespace

extern "C" {

bool software_gpu_launch(cudaStream_t stream, const char* name, const SoftwareGpuRange* ranges,
                         size_t count) {
  Locked gpu;
  return gpu->launch(gpu->stream(stream), name, {ranges, ranges + count});
}

bool software_gpu_is_pinned(const void* address) {
  if (!pinned_bytes) return false;
  Locked gpu;
  const Region* region = gpu->region_at(number(address));
  return region && region->is_pinned;
}

void software_gpu_host_access(const char* name, SoftwareGpuRange range) {
  if (range.nbytes && software_gpu_is_pinned(range.begin))
    Locked()->check(name, nullptr, range.writes ? "writes" : "reads", range);
}

// The stream's events are "not ready" for that much longer, unless the host waits for them.
void software_gpu_stall(cudaStream_t handle, int64_t nanoseconds) {
  Locked gpu;
  CUstream_st& stream = gpu->stream(handle);
  gpu->enqueue(stream);
  stream.ends_at += std::chrono::nanoseconds(nanoseconds);
}

const char* software_gpu_take_races() {
  thread_local std::string lines;
  lines.clear();
  for (const auto& race : std::exchange(Locked()->races, {})) lines += race + "\n";
  return lines.c_str();
}

size_t software_gpu_host_waits() { return Locked()->host_waits; }
size_t software_gpu_pinned_bytes() { return pinned_bytes; }

void software_gpu_get_settings(Settings* settings) { *settings = Locked()->settings; }

void software_gpu_set_settings(const Settings* settings) {
  Locked gpu;
  gpu->random.seed(settings->seed);
  gpu->settings = *settings;
}
}
