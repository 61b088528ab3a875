// A tool that intercepts every queue, and times kernels as AMD's profiler does: each gets a signal of the tool's, and
// a barrier after it completes the program's. Load it with HSA_TOOLS_LIB.
// build: library
// build: only 5.2.3 7.2
// build: flags -DAMD_INTERNAL_BUILD
#include "workload.h"
#include <hsa/hsa_api_trace.h>
#include <mutex>
#include <vector>

static CoreApiTable core;
static AmdExtTable extensions;
static std::mutex mutex;
static auto &spare = *new std::vector<hsa_signal_t>;

static bool completed(hsa_signal_value_t, void *handle) {
  hsa_signal_t signal{reinterpret_cast<uint64_t>(handle)};
  core.hsa_signal_store_screlease_fn(signal, 1);
  std::lock_guard lock(mutex);
  spare.push_back(signal);
  return false;
}

static hsa_signal_t borrow() {
  std::lock_guard lock(mutex);
  if (spare.empty()) CHECK(core.hsa_signal_create_fn(1, 0, nullptr, &spare.emplace_back()));
  hsa_signal_t signal = spare.back();
  spare.pop_back();
  CHECK(extensions.hsa_amd_signal_async_handler_fn(signal, HSA_SIGNAL_CONDITION_LT, 1, completed, (void *)signal.handle));
  return signal;
}

static void intercept(const void *packets, uint64_t count, uint64_t, void *, hsa_amd_queue_intercept_packet_writer write) {
  std::vector<hsa_kernel_dispatch_packet_t> written;
  for (uint64_t at = 0; at < count; at++) {
    auto packet = static_cast<const hsa_kernel_dispatch_packet_t *>(packets)[at];
    written.push_back(packet);
    if ((packet.header & 0xff) != HSA_PACKET_TYPE_KERNEL_DISPATCH) continue;
    written.back().completion_signal = borrow();
    hsa_kernel_dispatch_packet_t barrier{};
    barrier.header = HSA_PACKET_TYPE_BARRIER_AND | 1 << HSA_PACKET_HEADER_BARRIER;
    barrier.completion_signal = packet.completion_signal;
    written.push_back(barrier);
  }
  write(written.data(), written.size());
}

static hsa_status_t create_queue(hsa_agent_t gpu, uint32_t slots, hsa_queue_type32_t type,
                                 void (*on_error)(hsa_status_t, hsa_queue_t *, void *), void *data, uint32_t scratch,
                                 uint32_t lds, hsa_queue_t **queue) {
  CHECK(extensions.hsa_amd_queue_intercept_create_fn(gpu, slots, type, on_error, data, scratch, lds, queue));
  CHECK(extensions.hsa_amd_profiling_set_profiler_enabled_fn(*queue, 1));
  return extensions.hsa_amd_queue_intercept_register_fn(*queue, intercept, nullptr);
}

extern "C" bool OnLoad(HsaApiTable *tables, uint64_t, uint64_t, const char *const *) {
  core = *tables->core_, extensions = *tables->amd_ext_;
  tables->core_->hsa_queue_create_fn = create_queue;
  return true;
}
