// die_at CALL POSITION VALUE CMD...: becomes CMD, which the kernel kills just before it makes that system call with
// that value as an argument.
#include "workload.h"
#include <cstddef>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>

int main(int argc, char **argv) {
  const unsigned call = int_arg(argc, argv, 1, 0), position = int_arg(argc, argv, 2, 0), value = int_arg(argc, argv, 3, 0);
  sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, unsigned(offsetof(seccomp_data, args) + 8 * position)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  sock_fprog program{6, filter};
  rlimit no_core{};
  CHECK(setrlimit(RLIMIT_CORE, &no_core));
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
  CHECK(execv(argv[4], argv + 4));
}
