// Kernels for sim_queues. Their argument is a page of host memory that starts with a counter.
#include <hip/hip_runtime.h>

extern "C" __global__ void count(unsigned *words) { atomicAdd(words, 1); }

// Counts, and ends when the host has set the next word.
extern "C" __global__ void gate(unsigned *words) {
  atomicAdd(words, 1);
  while (!static_cast<volatile unsigned *>(words)[1]) {}
}

// A loop whose two vector instructions run 100 times in every wave, between a load and a store.
extern "C" __global__ void churn(unsigned *words) {
  unsigned value = words[64 + threadIdx.x];
#pragma nounroll
  for (int i = 0; i < 100; i++) asm volatile("v_add_u32 %0, 1, %0\nv_add_u32 %0, 1, %0" : "+v"(value));
  words[512 + threadIdx.x] = value;
}
