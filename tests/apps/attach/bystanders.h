// Threads that notice whatever an injection could change.
#pragma once
#include "workload.h"
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <thread>
#include <vector>

inline bool stopping() { return !access("stop", F_OK); }

[[noreturn]] inline void fail(const char *what) {
  fprintf(stderr, "saw %s\n", what);
  _exit(verdict(false));
}

// Each waits in a call that a stop would interrupt. One sends itself queued signals, and counts them.
inline std::vector<std::thread> start_bystanders() {
  static std::atomic<int> handled;
  signal(SIGRTMIN, [](int) { handled++; });
  std::vector<std::thread> threads;
  auto keep = [&](const char *what, auto is_right) {
    threads.emplace_back([=] {
      while (!stopping())
        if (!is_right()) fail(what);
    });
  };
  keep("epoll_wait interrupted", [poller = epoll_create1(0)] {
    epoll_event event;
    return epoll_wait(poller, &event, 1, 20) == 0;
  });
  keep("sigtimedwait interrupted", [] {
    sigset_t none{};
    timespec limit{0, 20'000'000};
    return sigtimedwait(&none, nullptr, &limit) < 0 && errno == EAGAIN;
  });
  keep("poll interrupted", [] { return poll(nullptr, 0, 20) == 0; });
  keep("usleep interrupted", [] { return usleep(20'000) == 0; });
  keep("a lost signal", [] {
    int before = handled;
    return !raise(SIGRTMIN) && handled == before + 1 && !usleep(100);
  });
  // It waits for every thread to handle a signal of the C library's own.
  atexit([] { CHECK(setuid(getuid())); });
  return threads;
}

inline std::atomic<int> keeper_may_end;

inline void release_keeper() {
  keeper_may_end = 1;
  syscall(SYS_futex, &keeper_may_end, FUTEX_WAKE_PRIVATE, 1);
}

// Waits as a condition variable does, with known values in its registers. A thread that it starts inherits its
// priority, which shows that it was the one to be borrowed.
inline void keep_registers() {
#ifndef __HIP_DEVICE_COMPILE__
  setpriority(PRIO_PROCESS, gettid(), 19);
  sigset_t mask_before{}, mask_after{};
  pthread_sigmask(SIG_BLOCK, nullptr, &mask_before);
  unsigned char before[16][32], after[16][32];
  for (size_t byte = 0; byte < sizeof before; byte++) before[byte / 32][byte % 32] = byte * 7 + 1;
  timespec until;
  clock_gettime(CLOCK_MONOTONIC, &until);
  until.tv_sec += 3600;
  errno = EDOM;
#define EACH(instruction) ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" instruction "\n.endr"
  asm volatile(EACH("vmovdqu 32*\\n(%0), %%ymm\\n") : : "r"(before) : "memory");
  syscall(SYS_futex, &keeper_may_end, FUTEX_WAIT_BITSET_PRIVATE, 0, &until, nullptr, FUTEX_BITSET_MATCH_ANY);
  asm volatile(EACH("vmovdqu %%ymm\\n, 32*\\n(%0)") : : "r"(after) : "memory");
  if (errno != EDOM || !keeper_may_end) fail("a wait interrupted");
  if (memcmp(before, after, sizeof before)) fail("a vector register changed");
  pthread_sigmask(SIG_BLOCK, nullptr, &mask_after);
  if (memcmp(&mask_before, &mask_after, 8)) fail("the signal mask changed");
#endif
}

// From here on, that system call kills the process.
inline void forbid(unsigned call) {
  sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  sock_fprog program{4, filter};
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}
