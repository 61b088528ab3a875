// any_gpu [ROUNDS=5]: launches straight and then looping in each round, for ever if ROUNDS is 0. Prints READY after the
// first. It looks at no result, so it also runs where kernels are skipped.
// build: only 7.2
// build: flags --offload-arch=gfx950 --offload-arch=gfx1100 --offload-arch=gfx1201
#include "hip_workload.h"

extern "C" __global__ void straight(unsigned *words) { words[threadIdx.x] += 1; }

extern "C" __global__ void looping(volatile unsigned *words, unsigned count) {
  for (unsigned at = 0; at < count; at++) words[at] = at;
}

int main(int argc, char **argv) {
  const int rounds = int_arg(argc, argv, 1, 5);
  unsigned *words = device_zeros(1 << 18);
  for (int round = 0; !rounds || round < rounds; round++) {
    straight<<<1, 256>>>(words);
    looping<<<1, 1>>>(words, 8);
    CHECK(hipDeviceSynchronize());
    if (!round) ready();
    usleep(2000);
  }
}
