// Kernels for the programs that hang. Each takes one word of host memory.
#include <hip/hip_runtime.h>

extern "C" __global__ void step(unsigned *word) { *word += 1; }
extern "C" __global__ void later_step(unsigned *word) { *word += 2; }
extern "C" __global__ void open_gate(volatile unsigned *word) { *word = 1; }

// Each runs until its word is set. Those named after collectives stand in for them.
#define GATE(name)                                            \
  extern "C" __global__ void name(volatile unsigned *word) { \
    while (*word == 0) __builtin_amdgcn_s_sleep(127);         \
  }
GATE(gate)
GATE(resident)
GATE(all_reduce)
GATE(all_to_all)
