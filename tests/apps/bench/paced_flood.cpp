// paced_flood COUNT PER_SECOND: launches so many kernels at that rate, in batches as a graph does.
// It writes the packets itself, as HIP, the simulator and a collector are too much for two cores at 100,000 a second.
#include "hsa_workload.h"
#include <algorithm>
#include <chrono>
#include <thread>

EMBED(code, "hang_kernels.co");

int main(int argc, char **argv) {
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  constexpr uint64_t slots = 16384, batch = 100;
  const uint64_t count = int_arg(argc, argv, 1, 1), per_second = int_arg(argc, argv, 2, 1);
  Gpu gpu(code, code_end);
  const hsa_agent_t agent = all_gpus()[0];
  CHECK(hsa_queue_create(agent, slots, HSA_QUEUE_TYPE_MULTI, nullptr, nullptr, UINT32_MAX, UINT32_MAX, &gpu.queue));
  const hsa_signal_t done = new_signal(1);

  const auto start = Clock::now();
  for (uint64_t first = 0; first < count; first += batch) {
    const uint64_t end = std::min(first + batch, count);
    std::this_thread::sleep_until(start + Seconds(double(first) / per_second));
    while (end > hsa_queue_load_read_index_scacquire(gpu.queue) + slots) usleep(1000);
    gpu.reserve(end - first);
    for (uint64_t index = first; index < end; index++)
      gpu.write_dispatch(index, "step", index + 1 == count ? done : hsa_signal_t{});
    gpu.ring(end - 1);
  }
  wait_for_zero(done);
  printf("per_second=%.0f\n", count / Seconds(Clock::now() - start).count());
}
