// Kernels for hip_waits. Each takes one word.
#include <hip/hip_runtime.h>

extern "C" __global__ void warm_up(unsigned *word) { *word += 1; }
extern "C" __global__ void use_result(unsigned *word) { *word += 1; }

// Runs until its word is set.
extern "C" __global__ void fill_cache(volatile unsigned *word) {
  while (*word == 0) __builtin_amdgcn_s_sleep(127);
}

// Sets its word once the word after it is set.
extern "C" __global__ void publish(volatile unsigned *word) {
  while (word[2] == 0) __builtin_amdgcn_s_sleep(127);
  *word = 1;
}

// Prints as many lines as its word says.
extern "C" __global__ void log_progress(unsigned *lines) {
  for (unsigned i = 0; i < *lines; i++) printf("step %u of a computation that has a great deal to say about itself\n", i);
}
