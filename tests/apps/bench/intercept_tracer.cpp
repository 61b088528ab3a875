// The usual design of a tracer, as a baseline: intercept queues, and a signal and an asynchronous handler for each
// dispatch. It only keeps its records in memory, and prints how many it has. HSA_TOOLS_LIB loads it
// into launch_cost.
// build: library
// build: flags -DAMD_INTERNAL_BUILD
#include "workload.h"
#include <atomic>
#include <hsa/hsa_api_trace.h>
#include <mutex>
#include <vector>

extern std::atomic<int> tracer_backlog; // of launch_cost.cpp

namespace {

using Packet = hsa_kernel_dispatch_packet_t;

struct Record {
  Packet packet;
  uint64_t index;
  hsa_amd_profiling_dispatch_time_t time;
};

struct Dispatch {
  hsa_signal_t signal;
  hsa_agent_t gpu;
  Record record;
};

constexpr size_t kept_records = 4096;
CoreApiTable core;
AmdExtTable amd;
std::mutex pool_lock;
auto &pool = *new std::vector<Dispatch *>; // handlers may outlive static destructors
Record records[kept_records];
std::atomic<size_t> recorded;

Dispatch *from_pool() {
  std::lock_guard<std::mutex> held(pool_lock);
  if (pool.empty()) CHECK(core.hsa_signal_create_fn(1, 0, nullptr, &pool.emplace_back(new Dispatch)->signal));
  Dispatch *dispatch = pool.back();
  pool.pop_back();
  return dispatch;
}

bool on_completion(hsa_signal_value_t, void *argument) {
  auto *dispatch = static_cast<Dispatch *>(argument);
  Record &record = records[recorded++ % kept_records] = dispatch->record;
  CHECK(amd.hsa_amd_profiling_get_dispatch_time_fn(dispatch->gpu, dispatch->signal, &record.time));
  if (record.packet.completion_signal.handle) core.hsa_signal_subtract_screlease_fn(record.packet.completion_signal, 1);
  core.hsa_signal_silent_store_relaxed_fn(dispatch->signal, 1);
  tracer_backlog--;
  std::lock_guard<std::mutex> held(pool_lock);
  pool.push_back(dispatch);
  return false;
}

void on_packets(const void *packets, uint64_t count, uint64_t first, void *gpu,
                hsa_amd_queue_intercept_packet_writer write) {
  for (uint64_t offset = 0; offset < count; offset++) {
    Packet packet = static_cast<const Packet *>(packets)[offset];
    if (uint8_t(packet.header) == HSA_PACKET_TYPE_KERNEL_DISPATCH) {
      Dispatch *dispatch = from_pool();
      tracer_backlog++;
      dispatch->gpu = {reinterpret_cast<uint64_t>(gpu)};
      dispatch->record = {packet, first + offset, {}};
      packet.completion_signal = dispatch->signal;
      CHECK(amd.hsa_amd_signal_async_handler_fn(dispatch->signal, HSA_SIGNAL_CONDITION_LT, 1, on_completion, dispatch));
    }
    write(&packet, 1);
  }
}

hsa_status_t create_queue(hsa_agent_t gpu, uint32_t slots, hsa_queue_type32_t type,
                          void (*on_error)(hsa_status_t, hsa_queue_t *, void *), void *data, uint32_t scratch_bytes,
                          uint32_t lds_bytes, hsa_queue_t **queue) {
  CHECK(amd.hsa_amd_queue_intercept_create_fn(gpu, slots, type, on_error, data, scratch_bytes, lds_bytes, queue));
  CHECK(amd.hsa_amd_profiling_set_profiler_enabled_fn(*queue, 1));
  return amd.hsa_amd_queue_intercept_register_fn(*queue, on_packets, reinterpret_cast<void *>(gpu.handle));
}

// ROCr 7.2 overruns a buffer if more than 256 packets are pending across the ring's end, as they are behind a preempted
// thread. So a lap begins only when the last one has been passed on.
uint64_t reserve(const hsa_queue_t *queue, uint64_t count) {
  const uint64_t index = core.hsa_queue_add_write_index_screlease_fn(queue, count);
  if ((index & (queue->size - 1)) == 0)
    while (core.hsa_queue_load_read_index_scacquire_fn(queue) < index) usleep(100);
  return index;
}

} // namespace

extern "C" bool OnLoad(HsaApiTable *tables, uint64_t, uint64_t, const char *const *) {
  core = *tables->core_;
  amd = *tables->amd_ext_;
  tables->core_->hsa_queue_create_fn = create_queue;
  tables->core_->hsa_queue_add_write_index_screlease_fn = reserve;
  atexit([] { printf("intercepted=%zu\n", recorded.load()); });
  return true;
}
