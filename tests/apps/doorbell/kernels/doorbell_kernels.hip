// Kernels for the raw HSA programs. Their argument is a page of host memory that starts with a counter.
#include <hip/hip_runtime.h>

extern "C" __global__ void count(unsigned *words) { atomicAdd(words, 1); }

// Counts, and ends when the host has set the next word.
extern "C" __global__ void gate(unsigned *words) {
  atomicAdd(words, 1);
  while (!static_cast<volatile unsigned *>(words)[1]) {}
}

// Counts, and ends when the counter has reached the next word. It stands for a collective.
extern "C" __global__ void meet(unsigned *words) {
  atomicAdd(words, 1);
  while (static_cast<volatile unsigned *>(words)[0] < words[1]) {}
}
