// sim_smi GPU_ID MASK CMD...: listens for the driver's SMI events, starts CMD, and prints each line after "smi ".
#include "workload.h"
#include <cerrno>
#include <cstdint>
#include <fcntl.h>
#include <poll.h>
#include <string>
#include <sys/ioctl.h>

int main(int argc, char **argv) {
  CHECK(argc < 4);
  struct {
    uint32_t gpu_id, fd;
  } args = {uint32_t(atoi(argv[1])), 0};
  uint64_t mask = strtoull(argv[2], nullptr, 0);
  CHECK(ioctl(open("/dev/kfd", O_RDWR | O_CLOEXEC), _IOWR('K', 0x1f, args), &args));
  pollfd events = {int(args.fd), POLLIN, 0};
  CHECK(write(events.fd, &mask, sizeof mask) != sizeof mask);
  char byte;
  CHECK(read(events.fd, &byte, 1) != -1 || errno != EAGAIN);
  if (fork() == 0) CHECK(execvp(argv[3], argv + 3));

  std::string line;
  while (poll(&events, 1, 120000) == 1 && read(events.fd, &byte, 1) == 1) {
    line += byte;
    if (byte == '\n') dprintf(1, "smi %s", line.c_str()), line.clear();
  }
}
