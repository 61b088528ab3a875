// round_trips [COUNT=100] [MEBIBYTES=0]: the time to launch a kernel and wait for it, with so much GPU memory in use.
// It embeds hang_kernels.co.
#include "launcher.h"
#include "timing.h"

int main(int argc, char **argv) {
  Launcher launcher(4096 + (size_t(int_arg(argc, argv, 2, 0)) << 20));
  std::vector<double> times(int_arg(argc, argv, 1, 100));
  for (double &time : times)
    time = time_ns(CLOCK_MONOTONIC, 1, [&] {
      launcher.launch();
      CHECK(hipDeviceSynchronize());
    });
  printf("round_trip_us=%.2f\n", median(times) / 1e3);
}
