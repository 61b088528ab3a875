// hsa_hang SCENARIO: like hip_hang, for what only a program that writes its own packets can do.
#include "hsa_workload.h"
#include "scenario.h"
#include <thread>

EMBED(code, "hang_kernels.co");

static void run(Gpu &gpu, int steps) {
  for (int i = 0; i < steps; i++) {
    hsa_signal_t done = new_signal(1);
    gpu.launch("step", done);
    wait_for_zero(done);
  }
}

static void wait_for(hsa_signal_t signal) {
  ready();
  wait_for_zero(signal);
}

// The slot still holds a packet from the lap before.
static void unpublished_after_wrap() {
  Gpu gpu(code, code_end);
  run(gpu, 72);
  hsa_signal_t done = new_signal(1);
  gpu.reserve(1);
  for (int i = 0; i < 10; i++) gpu.launch("later_step", i == 9 ? done : hsa_signal_t{});
  wait_for(done);
}

// The last packet is the one that runs, so the two indices may be equal.
static void last_is_gate() {
  Gpu gpu(code, code_end);
  run(gpu, 3);
  *gpu.counter = 0;
  release_on_signal(gpu.counter);
  hsa_signal_t done = new_signal(1);
  gpu.launch("gate", done);
  wait_for(done);
}

static void barrier_before_its_producer() {
  Gpu gpu(code, code_end);
  hsa_signal_t produced = new_signal(1);
  uint64_t barrier = gpu.reserve(1);
  gpu.write_barrier(barrier, produced, {});
  gpu.ring(barrier);
  gpu.launch("step", produced);
  wait_for(produced);
}

static void last_step(hsa_signal_value_t count) {
  Gpu gpu(code, code_end);
  run(gpu, 3);
  hsa_signal_t done = new_signal(count);
  gpu.launch("later_step", done);
  wait_for(done);
}

// Healthy: a worker sleeps on a signal that only the host sets.
static void parked_worker() {
  Gpu gpu(code, code_end);
  run(gpu, 3);
  std::thread(wait_for, new_signal(1)).detach();
  sleep_for_ever();
}

int main(int argc, char **argv) {
  return run_scenario({{"unpublished_after_wrap", unpublished_after_wrap},
                       {"last_is_gate", last_is_gate},
                       {"barrier_before_its_producer", barrier_before_its_producer},
                       {"last_step", [] { last_step(1); }},
                       {"signal_counts_too_high", [] { last_step(2); }},
                       {"parked_worker", parked_worker}},
                      argc, argv);
}
