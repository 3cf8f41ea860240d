// The state of the software GPU: its cards, their streams, and which addresses they can reach.
//
// Device memory is host memory with a capacity. Work runs at once, and `order.h` judges whether the program
// would be right if it did not.
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <mutex>
#include <random>

#include "order.h"
#include "runtime.h"

// The clocks say what is sure to have ended. `ends_at` is for stopwatches, and for `torch.cuda._sleep`.
struct CUstream_st {
  size_t number;
  int device, priority;
  software_gpu::Clock clock;
  std::chrono::steady_clock::time_point ends_at;
};

struct CUevent_st {
  software_gpu::Clock clock;
  std::chrono::steady_clock::time_point ends_at;
};

namespace software_gpu {
using Time = std::chrono::steady_clock;

constexpr size_t MiB = 1 << 20, kGranule = 2 * MiB;

inline size_t setting(const char* name, size_t otherwise) {
  const char* text = getenv(name);
  if (!text || !*text) return otherwise;
  char* rest;
  size_t value = strtoull(text, &rest, 10);
  if (*rest || *text == '-') fprintf(stderr, "%s=%s is not a whole number.\n", name, text), _exit(2);
  return value;
}

inline uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }
inline size_t whole_granules(size_t nbytes) { return (nbytes + kGranule - 1) / kGranule * kGranule; }

inline void* map(void* address, size_t nbytes, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* mapped = mmap(address, nbytes, protection, flags, -1, 0);
  return mapped == MAP_FAILED ? nullptr : mapped;
}

struct Region {
  uintptr_t end;
  int device;
  bool is_pinned;
};

// What a test can change while it runs. Kept in step with `_Settings` in controls.py.
struct Settings {
  // The rest of each card is as if another process held it.
  size_t usable_bytes;
  size_t most_pinned_bytes;
  // The chance that a poll says "not ready" of work that the host has not waited for.
  size_t lag_percent;
  size_t seed;
};

inline thread_local int current_device = 0;
inline std::atomic<size_t> pinned_bytes = 0;
inline std::mutex mutex;

struct Machine {
  const size_t capacity_bytes = setting("SOFTWARE_GPU_MIB", 2048) * MiB;
  const int count = setting("SOFTWARE_GPU_COUNT", 1);
  const bool aborts = setting("SOFTWARE_GPU_ABORT", 0);
  Settings settings{capacity_bytes, setting("SOFTWARE_GPU_PINNED_MIB", SIZE_MAX / MiB) * MiB,
                    setting("SOFTWARE_GPU_LAG_PERCENT", 0), 0};
  std::mt19937 random{0};

  std::vector<size_t> used_bytes = std::vector<size_t>(count);
  std::vector<bool> has_context = std::vector<bool>(count);
  // The first `count` are the devices' default streams.
  std::vector<CUstream_st*> streams;
  std::map<uintptr_t, Region> regions;
  Clock host;
  History history;
  std::vector<std::string> races;
  size_t host_waits = 0;

  Machine() {
    for (int device = 0; device < count; ++device) new_stream(device, 0);
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  }

  bool has(int device) const { return 0 <= device && device < count; }

  CUstream_st* new_stream(int device, int priority) {
    return streams.emplace_back(new CUstream_st{streams.size(), device, priority, {}, {}});
  }

  CUstream_st& stream(cudaStream_t handle) {
    bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
    return is_default ? *streams[current_device] : *handle;
  }

  // The host blocks until that work has ended.
  void wait_for(const Clock& work) {
    host_waits += !host.covers(work);
    host.join(work);
  }

  void synchronize(int device) {
    Clock work;
    for (const CUstream_st* each : streams)
      if (each->device == device) work.join(each->clock);
    wait_for(work);
  }

  // A program that has been told "ready" may rely on it.
  cudaError_t query(const Clock& clock, Time::time_point ends_at) {
    if (host.covers(clock)) return cudaSuccess;
    if (Time::now() < ends_at || random() % 100 < settings.lag_percent) return cudaErrorNotReady;
    host.join(clock);
    return cudaSuccess;
  }

  const Region* region_at(uintptr_t address) const {
    auto after = regions.upper_bound(address);
    if (after == regions.begin() || std::prev(after)->second.end <= address) return nullptr;
    return &std::prev(after)->second;
  }

  bool is_reachable(uintptr_t begin, uintptr_t end) const {
    while (const Region* region = begin < end ? region_at(begin) : nullptr) begin = region->end;
    return begin >= end;
  }

  size_t free_bytes(int device) const {
    size_t usable_bytes = std::min(settings.usable_bytes, capacity_bytes);
    return usable_bytes - std::min(usable_bytes, used_bytes[device]);
  }

  bool take(int device, size_t nbytes) {
    if (nbytes > free_bytes(device)) return false;
    used_bytes[device] += nbytes, has_context[device] = true;
    return true;
  }

  // The lowest free place in one arena, since the allocator breaks ties by address and runs must repeat.
  void* free_address(size_t nbytes) const {
    static const size_t arena_bytes = 16 * capacity_bytes * count;
    static const uintptr_t arena = number(map(nullptr, arena_bytes + kGranule, PROT_NONE));
    uintptr_t at = whole_granules(arena);
    for (auto next = regions.lower_bound(at); next != regions.end() && next->first < at + nbytes; ++next)
      at = next->second.end;
    return arena && at + nbytes <= arena + arena_bytes ? reinterpret_cast<void*>(at) : nullptr;
  }

  void report(const std::string& race) {
    if (std::find(races.begin(), races.end(), race) != races.end()) return;
    races.push_back(race);
    fprintf(stderr, "software GPU: race: %s\n", race.c_str());
    if (aborts) abort();
  }

  // With no stream, it is the host that acts.
  void check(const char* name, const CUstream_st* stream, const char* verb, SoftwareGpuRange range) {
    uintptr_t begin = number(range.begin);
    history.check(begin, begin + range.nbytes, range.writes, stream ? stream->clock : host, [&](auto& old) {
      report(name + (stream ? " on stream " + std::to_string(stream->number) : " on the host") + " " + verb +
             " memory that " + old.name + " on stream " + std::to_string(old.stream) + " may still be " +
             (old.writes ? "writing" : "reading"));
    });
  }

  // Gives the stream one more piece of work. A stall that the host has waited for is over.
  void enqueue(CUstream_st& stream) {
    if (host.covers(stream.clock)) stream.ends_at = {};
    stream.ends_at = std::max(stream.ends_at, Time::now());
    stream.clock.join(host);
    stream.clock.tick(stream.number);
  }

  bool launch(CUstream_st& stream, const char* name, const std::vector<SoftwareGpuRange>& ranges) {
    for (const auto& range : ranges)
      if (!is_reachable(number(range.begin), number(range.begin) + range.nbytes))
        return report(std::string(name) + " uses memory that has been freed, unmapped or unpinned"), false;
    enqueue(stream);
    for (const auto& range : ranges) {
      if (!range.nbytes) continue;
      check(name, &stream, range.writes ? "writes" : "reads", range);
      Access access{name, stream.number, stream.clock.at(stream.number), range.writes};
      history.add(number(range.begin), number(range.begin) + range.nbytes, access);
    }
    return true;
  }

  void release(const char* name, const void* address, size_t nbytes) {
    uintptr_t begin = number(address);
    check(name, nullptr, "releases", {address, nbytes, true});
    history.forget(begin, begin + nbytes);
    regions.erase(regions.lower_bound(begin), regions.lower_bound(begin + nbytes));
  }

  cudaError_t pin(const void* address, size_t nbytes) {
    uintptr_t begin = number(address);
    auto next = regions.lower_bound(begin);
    if (!address || !nbytes) return cudaErrorInvalidValue;
    if (region_at(begin) || (next != regions.end() && next->first < begin + nbytes))
      return cudaErrorHostMemoryAlreadyRegistered;
    if (pinned_bytes + nbytes > settings.most_pinned_bytes) return cudaErrorMemoryAllocation;
    regions[begin] = {begin + nbytes, current_device, true};
    pinned_bytes += nbytes;
    return cudaSuccess;
  }

  // How many bytes were pinned there.
  size_t unpin(const char* name, const void* address) {
    auto found = regions.find(number(address));
    if (found == regions.end() || !found->second.is_pinned) return 0;
    size_t nbytes = found->second.end - found->first;
    release(name, address, nbytes);
    pinned_bytes -= nbytes;
    return nbytes;
  }
};

// Never destroyed: torch frees memory from its own destructors, in any order.
inline Machine* machine = nullptr;

// The machine, for as long as this object lives.
struct Locked {
  std::lock_guard<std::mutex> guard{mutex};
  Machine* operator->() { return machine ? machine : machine = new Machine; }
};

}  // namespace software_gpu
