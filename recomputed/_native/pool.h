// An allocator for CPU tensors that stays under a cap on the resident set, as CUDA's does under its own.
//
// malloc keeps freed tensors resident in places that later ones do not fit, and to have them returned costs a
// page fault for every 4 KiB. This keeps freed ranges, joins neighbours, and gives back only what it must.
// It also sees each allocation before it happens, so Python can evict for it, or refuse it.
//
// Once installed it stays, because oneDNN frees through whichever allocator is current. With no cap it
// passes everything on, and only notes how high the resident set gets.
#pragma once

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

#include "tensors.h"

namespace recomputed {

class Pool final : public c10::Allocator {
 public:
  // Never destroyed: tensors outlive static objects.
  static Pool& instance() {
    static Pool* pool = new Pool;
    return *pool;
  }

  // `make_room(nbytes, is_own_work)` is called before an allocation that would pass the cap. 0 is no cap.
  void set_cap(int64_t cap_bytes, py::handle make_room) {
    std::lock_guard lock(mutex_);
    if (statm_ < 0) statm_ = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    make_room_ = make_room;
    cap_bytes_ = cap_bytes;
    if (cap_bytes) return;
    measure();
    give_back(cached_bytes);
    most_live_bytes_ = live_bytes_;
  }

  int64_t take_peak() {
    std::lock_guard lock(mutex_);
    measure();
    return std::exchange(peak_bytes_, 0);
  }

  // That much is about to become resident in some other way.
  void make_way(int64_t nbytes) {
    std::lock_guard lock(mutex_);
    if (cap_bytes_) give_back(nbytes - room_above(measure()));
  }

  // The cache counts as resident, so a tensor that has ended its life in a file must not join it.
  void note_paged_out(char* data) {
    std::lock_guard lock(mutex_);
    if (live_.count(data)) paged_out_.insert(data);
  }

  std::atomic<int64_t> cached_bytes = 0;

  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes < LEAST_BYTES || nbytes > MOST_BYTES) return inner_->allocate(nbytes);
    void* data = cap_bytes_ ? take(round_up(nbytes, page_bytes_)) : nullptr;
    if (data) c10::profiledCPUMemoryReporter().New(data, nbytes);
    else data = inner_->raw_allocate(nbytes);
    return {data, data, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }

 private:
  static constexpr size_t LEAST_BYTES = 64 << 10, MOST_BYTES = size_t{1} << 60;
  static constexpr int64_t HUGE_PAGE_BYTES = 2 << 20, MOST_UNCACHED_BYTES = 256 << 20;

  Pool() {
    c10::SetCPUAllocator(this, std::numeric_limits<uint8_t>::max());
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     Pool& pool = instance();
                     close(std::exchange(pool.statm_, -1));  // It describes the parent.
                     pool.cap_bytes_ = 0;
                     pool.mutex_.unlock();
                   });
  }

  static int64_t round_up(int64_t nbytes, int64_t unit) { return (nbytes + unit - 1) / unit * unit; }

  int64_t measure() {
    char text[128] = {};
    const char* field = pread(statm_, text, sizeof(text) - 1, 0) > 0 ? strchr(text, ' ') : nullptr;
    const int64_t resident_bytes = field ? atoll(field) * page_bytes_ : 0;
    peak_bytes_ = std::max(peak_bytes_, resident_bytes);
    return resident_bytes;
  }

  // A kernel's own buffers, such as BLAS's, come unannounced. The cache must not leave them no room.
  int64_t room_above(int64_t resident_bytes) const {
    return cap_bytes_ - std::min(cap_bytes_ / 48, MOST_UNCACHED_BYTES) - resident_bytes;
  }

  // Null if the system has no more to give. The inner allocator then raises torch's usual error.
  void* take(int64_t nbytes) {
    static thread_local bool is_making_room = false;
    std::unique_lock lock(mutex_);
    int64_t resident_bytes = measure();
    // The thread that started a parallel loop may hold the GIL while it waits for this one.
    if (cap_bytes_ && resident_bytes - cached_bytes + nbytes > cap_bytes_ && !at::in_parallel_region()) {
      lock.unlock();
      const bool was_making_room = std::exchange(is_making_room, true);
      auto done = c10::make_scope_exit([&] { is_making_room = was_making_room; });
      {
        py::gil_scoped_acquire gil;
        make_room_(nbytes, is_unobserved || was_making_room);
      }
      lock.lock();
      resident_bytes = measure();
    }
    const int64_t room_bytes = room_above(resident_bytes);
    auto best = by_size_.lower_bound({nbytes, nullptr});
    const bool is_new = best == by_size_.end();
    char* data = is_new ? grow(nbytes, room_bytes) : best->second;
    if (!data) return nullptr;
    const int64_t length = by_address_[data];
    forget(data);
    if (length > nbytes) remember(data + nbytes, length - nbytes);
    live_[data] = nbytes;
    most_live_bytes_ = std::max(most_live_bytes_, live_bytes_ += nbytes);
    if (!is_new) give_back(-room_bytes);  // The rest of the process may have grown.
    return data;
  }

  // The cache is only ever a stand-in for tensors that were live, so it hardly adds to the peak.
  char* grow(int64_t nbytes, int64_t room_bytes) {
    int64_t length = round_up(nbytes, HUGE_PAGE_BYTES);
    if (length > room_bytes + cached_bytes) length = nbytes;
    const int64_t most_bytes = std::max(most_live_bytes_, live_bytes_ + nbytes);
    const int64_t unused_bytes = most_bytes + most_bytes / 64 - live_bytes_ - cached_bytes;
    give_back(std::max(length - room_bytes, nbytes - unused_bytes));
    void* mapped = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
    madvise(mapped, length, MADV_HUGEPAGE);
#endif
    // Untouched pages would not be counted until some later kernel wrote them.
    for (int64_t at = 0; at < length; at += page_bytes_) static_cast<volatile char*>(mapped)[at] = 0;
    return remember(static_cast<char*>(mapped), length);
  }

  // The smallest ranges go first, as they are the least likely to be used again.
  void give_back(int64_t nbytes) {
    while (nbytes > 0 && !by_size_.empty()) {
      auto [length, data] = *by_size_.begin();
      const int64_t kept = std::max<int64_t>(length - round_up(nbytes, HUGE_PAGE_BYTES), 0);
      forget(data);
      munmap(data + kept, length - kept);
      if (kept) remember(data, kept);
      nbytes -= length - kept;
    }
  }

  // Returns where the range starts, once it has been joined with its neighbours.
  char* remember(char* data, int64_t length) {
    if (by_address_.count(data + length)) length += forget(data + length);
    auto next = by_address_.lower_bound(data);
    if (next != by_address_.begin() && std::prev(next)->first + std::prev(next)->second == data) {
      data = std::prev(next)->first;
      length += forget(data);
    }
    by_address_[data] = length;
    by_size_.insert({length, data});
    cached_bytes += length;
    return data;
  }

  int64_t forget(char* data) {
    const int64_t length = by_address_.extract(data).mapped();
    by_size_.erase({length, data});
    cached_bytes -= length;
    return length;
  }

  static void release(void* data) {
    Pool& pool = instance();
    std::unique_lock lock(pool.mutex_);
    auto entry = pool.live_.extract(static_cast<char*>(data));
    // A peak always comes just before something is freed.
    if (!entry || !pool.cap_bytes_) pool.measure();
    if (!entry) return lock.unlock(), pool.inner_->raw_deallocate(data);
    c10::profiledCPUMemoryReporter().Delete(data);
    pool.live_bytes_ -= entry.mapped();
    if (!pool.paged_out_.erase(entry.key()) && pool.cap_bytes_) pool.remember(entry.key(), entry.mapped());
    else munmap(data, entry.mapped());
  }

  c10::Allocator* const inner_ = c10::GetCPUAllocator();
  const int64_t page_bytes_ = sysconf(_SC_PAGESIZE);
  std::mutex mutex_;
  std::atomic<int64_t> cap_bytes_ = 0;
  py::handle make_room_;
  int statm_ = -1;
  std::map<char*, int64_t> live_, by_address_;
  std::set<std::pair<int64_t, char*>> by_size_;
  std::set<char*> paged_out_;
  int64_t live_bytes_ = 0, most_live_bytes_ = 0, peak_bytes_ = 0;
};
}  // namespace recomputed
