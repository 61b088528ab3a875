// syscall_cost [empty]: the CPU time of a system call that has nothing to do with a GPU. `empty` first puts a BPF
// program that only returns on the two tracepoints that gpu-trace uses.
#include "timing.h"
#include <cerrno>
#include <linux/bpf.h>
#include <sys/syscall.h>

static int bpf(int command, bpf_attr &request) {
  const int file = syscall(SYS_bpf, command, &request, sizeof request);
  CHECK(file < 0 ? errno : 0);
  return file;
}

static void attach_empty_program(const char *tracepoint) {
  const bpf_insn return_zero[] = {{BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_0}, {BPF_JMP | BPF_EXIT}};
  static bpf_attr load, attach; // all of each union must be zeroed
  load.prog_type = BPF_PROG_TYPE_RAW_TRACEPOINT;
  load.insns = reinterpret_cast<uint64_t>(return_zero);
  load.insn_cnt = std::size(return_zero);
  load.license = reinterpret_cast<uint64_t>("MIT");
  attach.raw_tracepoint.name = reinterpret_cast<uint64_t>(tracepoint);
  attach.raw_tracepoint.prog_fd = bpf(BPF_PROG_LOAD, load);
  bpf(BPF_RAW_TRACEPOINT_OPEN, attach);
}

int main(int argc, char **) {
  if (argc > 1)
    for (auto tracepoint : {"sys_enter", "sys_exit"}) attach_empty_program(tracepoint);
  std::vector<double> times(101);
  for (double &time : times) time = time_ns(CLOCK_THREAD_CPUTIME_ID, 2000, getppid);
  printf("syscall_ns=%.1f\n", median(times));
}
