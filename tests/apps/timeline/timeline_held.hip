// Holds a stream with a kernel that waits for the host, queues 100 kernels behind it, and only then lets it go.
// Benchmarks do this to keep the cost of launches out of their times.
#include "hip_workload.h"

extern "C" __global__ void hold(volatile unsigned *go) {
  while (!*go) {}
}

extern "C" __global__ void queued_step(unsigned *count) { *count += 1; }

int main() {
  const unsigned steps = 100;
  unsigned *go = host_zeros(1), *count = host_zeros(1);
  hipStream_t stream = new_stream();
  hold<<<1, 1, 0, stream>>>(go);
  for (unsigned i = 0; i < steps; i++) queued_step<<<1, 1, 0, stream>>>(count);
  *go = 1;
  CHECK(hipStreamSynchronize(stream));
  return verdict(*count == steps);
}
