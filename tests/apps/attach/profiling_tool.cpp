// A tool that intercepts every queue, and times kernels as AMD's profiler does. Each gets a new signal, which goes from
// 0 to -1 and is then destroyed, and a barrier after it completes the program's. At exit it says what it saw. Load it
// with HSA_TOOLS_LIB.
// build: library
// build: only 5.2.3 7.2
// build: flags -DAMD_INTERNAL_BUILD
#include "workload.h"
#include <atomic>
#include <hsa/hsa_api_trace.h>
#include <vector>

static CoreApiTable core;
static AmdExtTable extensions;
static std::atomic<unsigned> kernels, ended, timed, copies;

struct Launch {
  hsa_agent_t gpu;
  hsa_signal_t signal;
};

static bool completed(hsa_signal_value_t, void *argument) {
  auto *launch = static_cast<Launch *>(argument);
  hsa_amd_profiling_dispatch_time_t time{};
  CHECK(extensions.hsa_amd_profiling_get_dispatch_time_fn(launch->gpu, launch->signal, &time));
  timed += time.end > time.start;
  CHECK(core.hsa_signal_destroy_fn(launch->signal));
  delete launch;
  ended++;
  return false;
}

static hsa_signal_t follow(hsa_agent_t gpu) {
  hsa_signal_t signal;
  CHECK(core.hsa_signal_create_fn(0, 0, nullptr, &signal));
  CHECK(extensions.hsa_amd_signal_async_handler_fn(signal, HSA_SIGNAL_CONDITION_EQ, -1, completed, new Launch{gpu, signal}));
  kernels++;
  return signal;
}

template <auto entry, class... Arguments> static hsa_status_t copy(Arguments... arguments) {
  copies++;
  return (extensions.*entry)(arguments...);
}

static void report() {
  for (int patience = 10000; ended != kernels && patience; patience--) usleep(1000);
  fprintf(stderr, "the tool saw %u kernels, timed %u, and %u copies\n", +kernels, +timed, +copies);
}

static void intercept(const void *packets, uint64_t count, uint64_t, void *gpu, hsa_amd_queue_intercept_packet_writer write) {
  std::vector<hsa_kernel_dispatch_packet_t> written;
  for (uint64_t at = 0; at < count; at++) {
    auto packet = static_cast<const hsa_kernel_dispatch_packet_t *>(packets)[at];
    written.push_back(packet);
    if ((packet.header & 0xff) != HSA_PACKET_TYPE_KERNEL_DISPATCH) continue;
    written.back().completion_signal = follow({reinterpret_cast<uint64_t>(gpu)});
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
  return extensions.hsa_amd_queue_intercept_register_fn(*queue, intercept, reinterpret_cast<void *>(gpu.handle));
}

extern "C" bool OnLoad(HsaApiTable *tables, uint64_t, uint64_t, const char *const *) {
  core = *tables->core_, extensions = *tables->amd_ext_;
  tables->core_->hsa_queue_create_fn = create_queue;
  tables->amd_ext_->hsa_amd_memory_async_copy_fn = copy<&AmdExtTable::hsa_amd_memory_async_copy_fn>;
  atexit(report);
  return true;
}
