// printf: a kernel prints to a pipe, through a thread of the runtime.
//   fault=none     another process reads the pipe, and short kernels print again and again
//         unread   nobody reads it
//         stops    its reader is stopped
//         locked   the thread that waits for the kernel has locked stdout
//         kernel   the printing is over, and a later kernel never ends
#pragma once
#include "stage.h"
#include <fcntl.h>

inline void printf_scenario() {
  fork_ranks();
  std::string fault = word_of("fault", "none");
  int ends[2];
  CHECK(pipe(ends));
  fcntl(ends[1], F_SETPIPE_SZ, 4096);
  if (fault != "unread") {
    if (fork() == 0) {
      alarm(120);
      close(ends[1]);
      if (fault == "stops") confess(), raise(SIGSTOP);
      for (char text[4096]; read(ends[0], text, sizeof text) > 0;) {}
      _exit(0);
    }
    close(ends[0]);
  }
  hipStream_t stream = start_gpu();
  if (fault != "none" && fault != "stops") confess();
  unsigned *lines = pinned_zeros();
  *lines = fault == "unread" || fault == "stops" ? 1000 : 1;
  // The first call of a kernel that prints sets up the runtime's thread, which takes a while.
  launch("log_progress", stream, pinned_zeros());
  wait_for(stream);
  ready();
  dup2(ends[1], STDOUT_FILENO);
  if (fault == "locked") flockfile(stdout);
  for (;;) {
    launch("log_progress", stream, lines);
    if (fault == "kernel") launch("fill_cache", stream, pinned_zeros());
    wait_for(stream);
    usleep(10000);
  }
}
