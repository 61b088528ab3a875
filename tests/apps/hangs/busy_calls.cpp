// busy_calls [in-kernel]: threads that compute for a moment and then make a system call that a stop would fail or cut
// short, and one that only spins. It ends with its verdict once the file `stop` exists. With `in-kernel`, one more
// thread is nearly always inside such a call, and never sleeps.
//
// busy_calls unsampled CMD...: becomes CMD, to which perf_event_open is forbidden, as it is on many hosts.
#include "workload.h"
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstring>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <thread>

static std::atomic<bool> is_right{true};
static constexpr ssize_t BYTES = 1 << 20;

static void compute() {
  auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (std::chrono::steady_clock::now() < until) {}
}

template <class Call> static void repeat(const char *name, Call succeeds) {
  std::thread([=] {
    do compute();
    while (succeeds());
    fprintf(stderr, "%s was disturbed\n", name);
    is_right = false;
  }).detach();
}

extern "C" __attribute__((noinline)) void spin_for_ever() {
  for (;;) asm volatile("pause");
}

static void run_unsampled(char **command) {
  sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EACCES),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  sock_fprog program{4, filter};
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
  CHECK(execv(command[0], command));
}

int main(int argc, char **argv) {
  if (argc > 2 && !strcmp(argv[1], "unsampled")) run_unsampled(argv + 2);
  static char sent[BYTES], received[BYTES], noise[BYTES];
  static int pipe_ends[2], sockets[2];
  CHECK(pipe(pipe_ends));
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));

  repeat("epoll_wait", [poller = epoll_create1(0)] {
    epoll_event event;
    return epoll_wait(poller, &event, 1, 1) == 0;
  });
  repeat("sigtimedwait", [] {
    sigset_t none{};
    timespec limit{0, 20'000};
    return sigtimedwait(&none, nullptr, &limit) < 0 && errno == EAGAIN;
  });
  repeat("write", [] { return write(pipe_ends[1], sent, BYTES) == BYTES; });
  repeat("read", [] { return read(pipe_ends[0], received, BYTES) > 0; });
  repeat("send", [] { return send(sockets[1], sent, BYTES, 0) == BYTES; });
  repeat("recv", [] { return recv(sockets[0], received, BYTES, MSG_WAITALL) == BYTES; });
  if (argc > 1) repeat("getrandom", [] { return getrandom(noise, BYTES, 0) == BYTES; });
  std::thread(spin_for_ever).detach();

  ready();
  while (access("stop", F_OK)) usleep(2000);
  _exit(verdict(is_right));
}
