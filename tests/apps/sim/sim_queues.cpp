// Uses a queue through HSA alone. The argument picks what it does.
#include "hsa_workload.h"
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>
#include <array>
#include <thread>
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

using Packet = std::array<uint32_t, 16>;

static Packet *slot(Gpu &gpu, uint64_t index) {
  return static_cast<Packet *>(gpu.queue->base_address) + index % gpu.queue->size;
}

// Makes a dispatch, in a slot that nobody has reserved, and takes it out again.
static Packet dispatch(Gpu &gpu, const char *kernel, hsa_signal_t done = {}) {
  uint64_t index = hsa_queue_load_write_index_relaxed(gpu.queue);
  gpu.write_dispatch(index, kernel, done);
  Packet packet = *slot(gpu, index);
  slot(gpu, index)->front() = HSA_PACKET_TYPE_INVALID;
  return packet;
}

static void put(Gpu &gpu, uint64_t index, const Packet &packet) {
  std::copy(packet.begin() + 1, packet.end(), slot(gpu, index)->begin() + 1);
  __atomic_store_n(slot(gpu, index)->data(), packet[0], __ATOMIC_RELEASE);
}

static void submit(Gpu &gpu, const Packet &packet) {
  uint64_t index = gpu.reserve(1);
  put(gpu, index, packet);
  gpu.ring(index);
}

static void submit_word(uint32_t first_word) {
  Gpu gpu(code, code_end);
  submit(gpu, {first_word});
  wait_for_zero(new_signal(1));
}

// A dispatch, a vendor packet that no tracer knows, and an extended dispatch of 24 x 6 x 5 work-items.
static bool vendor_packets() {
  Gpu gpu(code, code_end);
  hsa_signal_t unknown_done = new_signal(1), dependency = new_signal(1), done = new_signal(1);
  Packet unknown = {0x7e << 16, 0, 42}, extended = dispatch(gpu, "count", done);
  memcpy(&unknown[14], &unknown_done, 8);
  extended[0] = (extended[0] & 0xff00) | 3 << 16 | 3 << 24; // the vendor type, its format, the dimensions
  extended[1] = 4 | 1 << 16;                                // workgroups of 4 x 1 x 1
  extended[3] = 3, extended[4] = 2 | 5 << 16;               // 3 x 2 x 5 clusters
  extended[5] = 2 | 3 << 8 | 1 << 16;                       // each of 2 x 3 x 1 workgroups
  memcpy(&extended[12], &dependency, 8);

  gpu.launch("count");
  submit(gpu, unknown);
  submit(gpu, extended);
  wait_for_zero(unknown_done);
  usleep(20000);
  bool has_waited = *gpu.counter == 1;
  hsa_signal_store_screlease(dependency, 0);
  wait_for_zero(done);
  return has_waited && *gpu.counter == 1 + 24 * 6 * 5;
}

// Producers that reserve more slots than there are, and dawdle at every step.
static bool race() {
  Gpu gpu(code, code_end);
  Packet packet = dispatch(gpu, "count");
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 16; seed++)
    threads.emplace_back([&, seed]() mutable {
      for (int batch = 0; batch < 20; batch++) {
        uint64_t first = gpu.reserve(5), last = first + 4;
        while (last >= hsa_queue_load_read_index_scacquire(gpu.queue) + gpu.queue->size) usleep(1000);
        if (rand_r(&seed) % 4 == 0) usleep(200);
        for (uint64_t index = first; index <= last; index++) put(gpu, index, packet);
        if (rand_r(&seed) % 4 == 0) usleep(200);
        gpu.ring(last);
      }
    });
  for (std::thread &thread : threads) thread.join();
  await_count(gpu, 16 * 20 * 5);
  return true;
}

// Acts out an interposer that rings for a packet before it has published it. Prints what comes of that.
static void over_advance() {
  Gpu gpu(code, code_end);
  hsa_signal_t done = new_signal(1);
  Packet packet = dispatch(gpu, "count", done);
  gpu.ring(0);
  put(gpu, 0, packet);
  wait_for_zero(done);
  printf("read index %lu, write index %lu\n", hsa_queue_load_read_index_scacquire(gpu.queue),
         hsa_queue_load_write_index_relaxed(gpu.queue));
  // Only now does the interposer raise the signal and publish the packet, in a slot that the device has passed.
  hsa_signal_add_screlease(done, 1);
  submit(gpu, packet);
  run(gpu, "count");
  printf("signal %ld\n", hsa_signal_load_scacquire(done));
}

// Breaks a rule while packet 0 runs and packet 1 waits behind it.
static void misbehave(const std::string &how) {
  Gpu gpu(code, code_end);
  gpu.reserve(2);
  gpu.write_dispatch(0, "gate");
  gpu.write_dispatch(1, "count");
  gpu.ring(1);
  await_count(gpu, 1);
  if (how == "edit-running") (*slot(gpu, 0))[3] = 2;
  if (how == "edit-waiting") (*slot(gpu, 1))[3] = 2;
  if (how == "withdraw") slot(gpu, 1)->front() = HSA_PACKET_TYPE_INVALID;
  if (how == "overrun") gpu.ring(gpu.reserve(100) + 99);
  if (how == "rewind") hsa_queue_store_write_index_screlease(gpu.queue, 1), gpu.ring(0);
  __atomic_store_n(gpu.counter + 1, 1, __ATOMIC_RELEASE);
  ready();
  pause();
}

int main(int argc, char **argv) {
  std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "restart") return verdict(restart());
  if (mode == "vendor") return verdict(vendor_packets());
  if (mode == "race") return verdict(race());
  if (mode == "over-advance") return over_advance(), 0;
  if (mode == "times") times();
  if (mode == "read-index") read_index();
  if (mode == "submit" && argc == 3) submit_word(strtoul(argv[2], nullptr, 0));
  if (mode == "misbehave" && argc == 3) misbehave(argv[2]);
  fputs("usage: sim_queues restart|vendor|race|over-advance|times|read-index|submit WORD|misbehave HOW\n", stderr);
  return 2;
}
