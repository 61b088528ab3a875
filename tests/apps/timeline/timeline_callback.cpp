// Runs three callbacks on a stream, each after a copy.
#include "hip_workload.h"

int main() {
  unsigned *host = host_zeros(1 << 16), *device = device_zeros(1 << 16);
  hipStream_t stream = new_stream();
  static int calls;
  for (int i = 0; i < 3; i++) {
    CHECK(hipMemcpyAsync(device, host, 1 << 18, hipMemcpyHostToDevice, stream));
    CHECK(hipStreamAddCallback(stream, [](hipStream_t, hipError_t, void *) { calls++; }, nullptr, 0));
  }
  CHECK(hipStreamSynchronize(stream));
  return verdict(calls == 3);
}
