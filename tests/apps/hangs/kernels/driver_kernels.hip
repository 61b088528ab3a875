// Kernels for driver_hang. Each takes one word of host memory.
#include <hip/hip_runtime.h>

extern "C" __global__ void step(unsigned *word) { *word += 1; }

// Only the second workgroup stays, which on a GPU with several XCCs is not on the first.
extern "C" __global__ void all_reduce(volatile unsigned *word) {
  while (blockIdx.x == 1 && *word == 0) __builtin_amdgcn_s_sleep(127);
}
