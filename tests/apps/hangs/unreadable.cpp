// A process whose memory cannot be read: its environment lies in a file whose server never answers. Needs root.
#include "scenario.h"
#include <fcntl.h>
#include <hsa/hsa.h>
#include <linux/fuse.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <thread>

template <class Body> static void reply(int fuse, const fuse_in_header &request, Body body, int error = 0) {
  fuse_out_header header{uint32_t(sizeof header + (error ? 0 : sizeof body)), -error, request.unique};
  iovec parts[] = {{&header, sizeof header}, {&body, header.len - sizeof header}};
  CHECK(writev(fuse, parts, 2) < 0);
}

static void serve_all_but_reads(int fuse) {
  alignas(8) static char buffer[FUSE_MIN_READ_BUFFER];
  auto &request = *reinterpret_cast<fuse_in_header *>(buffer);
  fuse_attr_out attributes{};
  attributes.attr.mode = S_IFREG | 0444;
  attributes.attr.size = 4096;
  while (read(fuse, buffer, sizeof buffer) > 0) {
    if (request.opcode == FUSE_INIT) reply(fuse, request, fuse_init_out{FUSE_KERNEL_VERSION, FUSE_KERNEL_MINOR_VERSION});
    else if (request.opcode == FUSE_GETATTR) reply(fuse, request, attributes);
    else if (request.opcode == FUSE_OPEN) reply(fuse, request, fuse_open_out{});
    else if (request.opcode != FUSE_READ && request.opcode != FUSE_INTERRUPT) reply(fuse, request, 0, ENOSYS);
  }
}

int main() {
  CHECK(unshare(CLONE_NEWNS) || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr));
  CHECK(hsa_init());
  int fuse = open("/dev/fuse", O_RDWR);
  std::string options = "rootmode=100000,user_id=0,group_id=0,allow_other,fd=" + std::to_string(fuse);
  CHECK(close(creat("silent", 0644)) || mount("silent", "silent", "fuse", 0, options.c_str()));
  std::thread(serve_all_but_reads, fuse).detach();

  int file = open("silent", O_RDONLY);
  void *page = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
  CHECK(page == MAP_FAILED || close(file));
  environ = static_cast<char **>(page);
  ready();
  sleep_for_ever();
}
