// A tool that makes every queue one of the runtime's intercept queues, and passes each packet on unchanged.
// Load it with HSA_TOOLS_LIB.
// build: library
// build: only 5.2.3 7.2
// build: flags -DAMD_INTERNAL_BUILD
#include "workload.h"
#include <hsa/hsa_api_trace.h>

static AmdExtTable *extensions;

static void pass_on(const void *packets, uint64_t count, uint64_t, void *,
                    hsa_amd_queue_intercept_packet_writer write) {
  write(packets, count);
}

static hsa_status_t create_queue(hsa_agent_t gpu, uint32_t slots, hsa_queue_type32_t type,
                                 void (*on_error)(hsa_status_t, hsa_queue_t *, void *), void *data,
                                 uint32_t scratch_bytes, uint32_t lds_bytes, hsa_queue_t **queue) {
  CHECK(extensions->hsa_amd_queue_intercept_create_fn(gpu, slots, type, on_error, data, scratch_bytes, lds_bytes,
                                                      queue));
  fputs("intercepting a queue\n", stderr);
  return extensions->hsa_amd_queue_intercept_register_fn(*queue, pass_on, nullptr);
}

extern "C" bool OnLoad(HsaApiTable *tables, uint64_t, uint64_t, const char *const *) {
  extensions = tables->amd_ext_;
  tables->core_->hsa_queue_create_fn = create_queue;
  return true;
}
