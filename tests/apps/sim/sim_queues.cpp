// Uses a queue through HSA alone. The argument picks what it does.
#include "hsa_workload.h"
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>
#include <vector>

EMBED(code, "sim_kernels.co");

static std::vector<hsa_agent_t> gpus() {
  std::vector<hsa_agent_t> found;
  auto add = [](hsa_agent_t agent, void *list) {
    hsa_device_type_t type;
    CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
    if (type == HSA_DEVICE_TYPE_GPU) static_cast<std::vector<hsa_agent_t> *>(list)->push_back(agent);
    return HSA_STATUS_SUCCESS;
  };
  CHECK(hsa_iterate_agents(add, &found));
  return found;
}

static hsa_signal_t run(Gpu &gpu, const char *kernel) {
  hsa_signal_t done = new_signal(1);
  gpu.launch(kernel, done);
  wait_for_zero(done);
  return done;
}

static bool restart() {
  for (int round = 0; round < 3; round++) {
    Gpu gpu(code, code_end);
    CHECK(hsa_signal_destroy(run(gpu, "count")));
    if (*gpu.counter != 1) return false;
    CHECK(hsa_queue_destroy(gpu.queue));
    CHECK(hsa_shut_down());
  }
  return true;
}

// Prints the queue's id, a dispatch's ticks, and its start as the runtime converts it. Then it dies without warning.
static void times() {
  Gpu gpu(code, code_end);
  CHECK(hsa_amd_profiling_set_profiler_enabled(gpu.queue, 1));
  hsa_signal_t done = run(gpu, "count");
  auto *signal = reinterpret_cast<amd_signal_t *>(done.handle);
  hsa_amd_profiling_dispatch_time_t time;
  uint64_t frequency;
  CHECK(hsa_amd_profiling_get_dispatch_time(gpus()[0], done, &time));
  CHECK(hsa_system_get_info(HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY, &frequency));
  printf("%d %lu %lu %lu %lu\n", getpid(), gpu.queue->id, signal->start_ts, signal->end_ts,
         time.start * (1000000000 / frequency));
  fflush(stdout);
  _exit(0);
}

static void await_count(Gpu &gpu, unsigned count) {
  while (__atomic_load_n(gpu.counter, __ATOMIC_ACQUIRE) < count) usleep(100);
}

// Prints the read index while packet 10 runs.
static void read_index() {
  Gpu gpu(code, code_end);
  for (int i = 0; i < 10; i++) gpu.launch("count");
  gpu.launch("gate");
  await_count(gpu, 11);
  printf("%lu\n", hsa_queue_load_read_index_scacquire(gpu.queue));
  fflush(stdout);
  _exit(0);
}

// Submits a packet of zeros but for its first word.
static void submit(uint32_t first_word) {
  Gpu gpu(code, code_end);
  auto *packet = static_cast<uint32_t *>(gpu.queue->base_address);
  uint64_t index = gpu.reserve(1);
  memset(packet + 1, 0, 60);
  __atomic_store_n(packet, first_word, __ATOMIC_RELEASE);
  gpu.ring(index);
  wait_for_zero(new_signal(1));
}

int main(int argc, char **argv) {
  std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "restart") return verdict(restart());
  if (mode == "times") times();
  if (mode == "read-index") read_index();
  if (mode == "submit" && argc == 3) submit(strtoul(argv[2], nullptr, 0));
  fputs("usage: sim_queues restart | times | read-index | submit WORD\n", stderr);
  return 2;
}
