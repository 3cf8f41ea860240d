// `offload.pages.Mapper`, for a program whose other threads may write a range at any time, as NumPy's can.
//
//     mover    watch ── copy the bytes ──────────────── replace: refused
//     writer                  write ─► SIGSEGV ─► write again
//
// A watched range is read-only. The handler makes it writable and notes that the copy is stale, so the writer
// never waits for Python.
//
// A write to a mapped file needs a new block on a file system that copies on write, and raises SIGBUS if the
// disk is full. The handler then detaches the range, so that the write goes to ordinary memory.
//
// The handlers stay installed, since a signal can arrive after its range has been replaced. They step aside
// for any fault that is not theirs.
#pragma once
#ifdef __linux__

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <map>
#include <mutex>

#include "pool.h"

namespace recomputed {

class Mapper {
 public:
  // Never destroyed: tensors outlive static objects.
  static Mapper& instance() {
    static Mapper* mapper = new Mapper;
    return *mapper;
  }

  void watch(uintptr_t address, size_t nbytes) {
    std::lock_guard lock(mutex_);
    install(SIGSEGV);
    install(SIGBUS);
    check(mprotect(at(address), nbytes, PROT_READ) == 0);
    Range& range = ranges_[address];
    range.nbytes = nbytes;
    range.is_watched = true;
  }

  void unwatch(uintptr_t address) {
    std::lock_guard lock(mutex_);
    auto found = ranges_.find(address);
    if (found == ranges_.end()) return;
    check(allow_writes(*found));
    if (found->second.fd < 0) ranges_.erase(found);
  }

  bool replace_by_file(uintptr_t address, size_t nbytes, int fd, off_t offset) {
    std::lock_guard lock(mutex_);
    if (!ranges_[address].is_watched) return false;
    check(map(address, nbytes, MAP_SHARED, fd, offset));
    ranges_[address] = {nbytes, fd, offset};
    return true;
  }

  bool replace_by_memory(uintptr_t address, size_t nbytes, uintptr_t source) {
    std::lock_guard lock(mutex_);
    if (!ranges_[address].is_watched) return false;
    check(mremap(at(source), nbytes, nbytes, MREMAP_MAYMOVE | MREMAP_FIXED, at(address)) != MAP_FAILED);
    ranges_.erase(address);
    ++changes_;
    return true;
  }

  bool writes_through(uintptr_t address) {
    std::lock_guard lock(mutex_);
    return shared(address);
  }

  void detach(uintptr_t address) {
    std::lock_guard lock(mutex_);
    if (Entry* entry = shared(address)) check(make_private(*entry));
    ranges_.erase(address);
  }

  bool page_out(uintptr_t address) {
    std::lock_guard lock(mutex_);
    Entry* entry = shared(address);
    if (entry) madvise(at(address), entry->second.nbytes, MADV_DONTNEED);
    return entry;
  }

  bool discard(uintptr_t address, size_t nbytes) {
    std::lock_guard lock(mutex_);
    return ranges_[address].is_watched && madvise(at(address), nbytes, MADV_DONTNEED) == 0;
  }

  void clear(uintptr_t address, size_t nbytes) {
    Pool::instance().note_paged_out(at(address));
    std::lock_guard lock(mutex_);
    ranges_.erase(address);
    check(map(address, nbytes, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  }

 private:
  struct Range {
    size_t nbytes = 0;
    int fd = -1;  // Of the file that it writes through to.
    off_t offset = 0;
    bool is_watched = false;
  };
  using Entry = std::pair<const uintptr_t, Range>;

  Mapper() {
    auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static char* at(uintptr_t address) { return reinterpret_cast<char*>(address); }

  static void check(bool has_succeeded) {
    if (has_succeeded) return;
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }

  Entry* shared(uintptr_t address) {
    auto found = ranges_.find(address);
    return found != ranges_.end() && found->second.fd >= 0 ? &*found : nullptr;
  }

  bool map(uintptr_t address, size_t nbytes, int flags, int fd, off_t offset) {
    ++changes_;
    return mmap(at(address), nbytes, PROT_READ | PROT_WRITE, MAP_FIXED | flags, fd, offset) != MAP_FAILED;
  }

  bool allow_writes(Entry& entry) {
    if (!std::exchange(entry.second.is_watched, false)) return true;
    ++changes_;
    return mprotect(at(entry.first), entry.second.nbytes, PROT_READ | PROT_WRITE) == 0;
  }

  bool make_private(Entry& entry) {
    auto& [address, range] = entry;
    if (!map(address, range.nbytes, MAP_PRIVATE | MAP_NORESERVE, range.fd, range.offset)) return false;
    range = {range.nbytes};
    return true;
  }

  // At each move, since `faulthandler` and others may have come or gone.
  void install(int number) {
    struct sigaction own = {}, before = {};
    own.sa_sigaction = on_fault;
    own.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(number, &own, &before);
    if (before.sa_sigaction != on_fault) displaced_[number == SIGBUS] = before;
  }

  static void on_fault(int number, siginfo_t* info, void*) {
    const int error = errno;
    Mapper& mapper = instance();
    const bool was_sent = info->si_code <= 0;
    std::lock_guard lock(mapper.mutex_);
    if (was_sent || !mapper.mend(number, reinterpret_cast<uintptr_t>(info->si_addr))) {
      // The fault comes again, to that handler. If that passes it back here, the default is next.
      const struct sigaction next = std::exchange(mapper.displaced_[number == SIGBUS], {});
      sigaction(number, &next, nullptr);
      if (was_sent) raise(number);
    }
    errno = error;
  }

  // Returns whether the instruction is worth another try.
  bool mend(int number, uintptr_t address) {
    auto after = ranges_.upper_bound(address);
    if (after != ranges_.begin()) {
      Entry& entry = *std::prev(after);
      if (address < entry.first + entry.second.nbytes) {
        if (number == SIGSEGV && entry.second.is_watched) return allow_writes(entry);
        if (number == SIGBUS && entry.second.fd >= 0) return make_private(entry);
      }
    }
    // It may have faulted just before the last change. A `thread_local` could call malloc here.
    return std::exchange(seen_changes_[syscall(SYS_gettid) % seen_changes_.size()], changes_) != changes_;
  }

  // Its holder touches no range, so a handler never waits for its own thread.
  std::mutex mutex_;
  std::map<uintptr_t, Range> ranges_;
  struct sigaction displaced_[2] = {};
  uint64_t changes_ = 0;
  std::array<uint64_t, 1024> seen_changes_ = {};
};
}  // namespace recomputed
#endif
