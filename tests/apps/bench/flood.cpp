// flood COUNT: launches so many kernels on one stream, as fast as HIP can.
// After the first, it waits for the end of its input.
#include "launcher.h"
#include <chrono>

int main(int argc, char **argv) {
  using Clock = std::chrono::steady_clock;
  const int count = int_arg(argc, argv, 1, 1);
  Launcher launcher;
  launcher.launch();
  CHECK(hipDeviceSynchronize());
  puts("READY");
  fflush(stdout);
  while (getchar() != EOF) {}

  const auto start = Clock::now();
  for (int launched = 1; launched < count; launched++) launcher.launch();
  CHECK(hipDeviceSynchronize());
  printf("per_second=%.0f\n", count / std::chrono::duration<double>(Clock::now() - start).count());
}
