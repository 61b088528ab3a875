// build: only 7.2
#include <hip/hip_runtime.h>

// Each updates its value in place, so a pass that is not undone shows. The tests look for the comments.
extern "C" __global__ void hot(unsigned *value, unsigned rounds) {
  unsigned x = *value;
  _Pragma("nounroll") for (unsigned i = 0; i < rounds; i++) x = x * x + i; // the loop of hot
  *value = x + 1;
}

extern "C" __global__ void waiting(volatile unsigned *value, unsigned rounds) {
  _Pragma("nounroll") for (unsigned i = 0; i < rounds; i++) *value += i; // the loop of waiting
}
