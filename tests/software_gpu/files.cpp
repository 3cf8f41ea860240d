// A file that is read into pinned memory, or written from it, is an access by the host.
#include <dlfcn.h>
#include <sys/uio.h>
#include <unistd.h>

#include "runtime.h"

#define CHECK_BUFFER(call, Buffer, writes)                                         \
  ssize_t call(int file, Buffer buffer, size_t nbytes, off64_t offset) {           \
    static auto real = reinterpret_cast<decltype(&call)>(dlsym(RTLD_NEXT, #call)); \
    software_gpu_host_access(#call, {buffer, nbytes, writes});                     \
    return real(file, buffer, nbytes, offset);                                     \
  }
#define CHECK_BUFFERS(call, writes)                                                       \
  ssize_t call(int file, const iovec* buffers, int count, off64_t offset, int flags) {    \
    static auto real = reinterpret_cast<decltype(&call)>(dlsym(RTLD_NEXT, #call));        \
    for (int i = 0; i < count; ++i)                                                       \
      software_gpu_host_access(#call, {buffers[i].iov_base, buffers[i].iov_len, writes}); \
    return real(file, buffers, count, offset, flags);                                     \
  }

extern "C" {
CHECK_BUFFER(pread64, void*, true)
CHECK_BUFFER(pwrite64, const void*, false)
CHECK_BUFFERS(preadv64v2, true)
CHECK_BUFFERS(pwritev64v2, false)
}
