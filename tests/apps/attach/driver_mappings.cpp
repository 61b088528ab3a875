// Linux refuses process_vm_readv on the real driver's mappings, and gpu-sim cannot make it refuse its own. With
// LD_PRELOAD, this library does.
// build: library
#include <cerrno>
#include <fstream>
#include <string>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static bool is_the_drivers(unsigned long address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; getline(maps, line);) {
    size_t dash;
    unsigned long start = stoul(line, &dash, 16), end = stoul(line.substr(dash + 1), nullptr, 16);
    if (address >= start && address < end) return line.find("/dev/dri/") != line.npos;
  }
  return false;
}

extern "C" ssize_t process_vm_readv(pid_t pid, const iovec *local, unsigned long locals, const iovec *remote,
                                    unsigned long remotes, unsigned long flags) noexcept {
  if (!is_the_drivers(reinterpret_cast<unsigned long>(remote->iov_base)))
    return syscall(SYS_process_vm_readv, pid, local, locals, remote, remotes, flags);
  errno = EFAULT;
  return -1;
}
