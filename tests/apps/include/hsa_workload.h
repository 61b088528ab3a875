// Start-up and packet writing for the raw HSA workloads: one GPU, one queue, one counter.
#pragma once
#include "workload.h"
#include <cstdint>
#include <cstring>
#include <hsa/hsa.h>
#include <string>
#include <vector>

// Also opens the runtime.
inline std::vector<hsa_agent_t> all_gpus() {
  std::vector<hsa_agent_t> found;
  auto add = [](hsa_agent_t agent, void *list) {
    hsa_device_type_t type;
    CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
    if (type == HSA_DEVICE_TYPE_GPU) static_cast<std::vector<hsa_agent_t> *>(list)->push_back(agent);
    return HSA_STATUS_SUCCESS;
  };
  CHECK(hsa_init());
  CHECK(hsa_iterate_agents(add, &found));
  return found;
}

inline hsa_signal_t new_signal(hsa_signal_value_t value) {
  hsa_signal_t signal;
  CHECK(hsa_signal_create(value, 0, nullptr, &signal));
  return signal;
}

inline void wait_for_zero(hsa_signal_t signal) {
  while (hsa_signal_wait_scacquire(signal, HSA_SIGNAL_CONDITION_EQ, 0, UINT64_MAX, HSA_WAIT_STATE_BLOCKED)) {}
}

class Gpu {
public:
  hsa_queue_t *queue;
  unsigned *counter; // the only argument of every kernel

  Gpu(const char *code, const char *code_end) {
    agent = all_gpus().at(0);
    hsa_region_t region{};
    CHECK(hsa_agent_iterate_regions(agent, find_kernarg_region, &region));
    char target[64];
    CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_NAME, target));
    uint64_t twin_size; // see EMBED()
    memcpy(&twin_size, code_end, sizeof twin_size);
    if (twin_size && !strcmp(target, "gfx942")) {
      code = code_end + sizeof twin_size;
      code_end = code + twin_size;
    }
    hsa_code_object_reader_t reader;
    CHECK(hsa_code_object_reader_create_from_memory(code, code_end - code, &reader));
    CHECK(hsa_executable_create_alt(HSA_PROFILE_BASE, HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT, nullptr, &executable));
    CHECK(hsa_executable_load_agent_code_object(executable, agent, reader, nullptr, nullptr));
    CHECK(hsa_executable_freeze(executable, nullptr));
    CHECK(hsa_queue_create(agent, 64, HSA_QUEUE_TYPE_MULTI, nullptr, nullptr, UINT32_MAX, UINT32_MAX, &queue));
    CHECK(hsa_memory_allocate(region, 4096, (void **)&counter));
    CHECK(hsa_memory_allocate(region, 4096, &arguments));
    *counter = 0;
    memset(arguments, 0, 4096);
    memcpy(arguments, &counter, sizeof counter);
  }

  uint64_t reserve(uint64_t slots) { return hsa_queue_add_write_index_screlease(queue, slots); }
  void ring(uint64_t index) { hsa_signal_store_screlease(queue->doorbell_signal, index); }

  // Fills a reserved slot with a dispatch of one work-item in each workgroup, header last.
  void write_dispatch(uint64_t index, const std::string &kernel, hsa_signal_t done = {}, uint32_t workgroups = 1) {
    hsa_executable_symbol_t symbol;
    CHECK(hsa_executable_get_symbol_by_name(executable, (kernel + ".kd").c_str(), &agent, &symbol));
    auto *packet = slot<hsa_kernel_dispatch_packet_t>(index);
    CHECK(hsa_executable_symbol_get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT, &packet->kernel_object));
    packet->setup = 1;
    packet->workgroup_size_x = packet->workgroup_size_y = packet->workgroup_size_z = 1;
    packet->grid_size_x = workgroups;
    packet->grid_size_y = packet->grid_size_z = 1;
    packet->kernarg_address = arguments;
    packet->completion_signal = done;
    publish(&packet->header, HSA_PACKET_TYPE_KERNEL_DISPATCH);
  }

  void write_barrier(uint64_t index, hsa_signal_t first, hsa_signal_t second) {
    auto *packet = slot<hsa_barrier_and_packet_t>(index);
    packet->dep_signal[0] = first;
    packet->dep_signal[1] = second;
    publish(&packet->header, HSA_PACKET_TYPE_BARRIER_AND);
  }

  void launch(const std::string &kernel, hsa_signal_t done = {}) {
    uint64_t index = reserve(1);
    write_dispatch(index, kernel, done);
    ring(index);
  }

private:
  hsa_agent_t agent{};
  hsa_executable_t executable;
  void *arguments;

  template <class Packet> Packet *slot(uint64_t index) {
    Packet *packet = (Packet *)queue->base_address + index % queue->size;
    memset((char *)packet + sizeof packet->header, 0, sizeof *packet - sizeof packet->header);
    return packet;
  }

  static void publish(uint16_t *header, hsa_packet_type_t type) {
    uint16_t value = type | 1 << HSA_PACKET_HEADER_BARRIER |
                     HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE |
                     HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE;
    __atomic_store_n(header, value, __ATOMIC_RELEASE);
  }

  static hsa_status_t find_kernarg_region(hsa_region_t region, void *out) {
    uint32_t flags = 0;
    hsa_region_get_info(region, HSA_REGION_INFO_GLOBAL_FLAGS, &flags);
    if (flags & HSA_REGION_GLOBAL_FLAG_KERNARG) *(hsa_region_t *)out = region;
    return HSA_STATUS_SUCCESS;
  }
};
