// Runs a callback on a stream. With `later`, it makes the stream once the file `make` exists, and runs the callback once
// `stop` does.
#include "hip_workload.h"

int main(int argc, char **) {
  unsigned *host = host_zeros(1 << 16), *device = device_zeros(1 << 16);
  if (argc > 1)
    for (ready(); access("make", F_OK); usleep(2000)) CHECK(hipDeviceSynchronize());
  hipStream_t stream = new_stream();
  CHECK(hipMemcpyAsync(device, host, 1 << 18, hipMemcpyHostToDevice, stream));
  while (argc > 1 && access("stop", F_OK)) usleep(2000);
  static int calls;
  for (int i = 0; i < 3; i++) {
    CHECK(hipMemcpyAsync(device, host, 1 << 18, hipMemcpyHostToDevice, stream));
    CHECK(hipStreamAddCallback(stream, [](hipStream_t, hipError_t, void *) { calls++; }, nullptr, 0));
  }
  CHECK(hipStreamSynchronize(stream));
  return verdict(calls == 3);
}
