// Any number of queues on any GPU, for raw HSA programs whose producers race.
#pragma once
#include "hsa_workload.h"
#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>
#include <vector>

EMBED(code, "doorbell_kernels.co");

using Packet = hsa_kernel_dispatch_packet_t;

// A GPU with the kernels loaded, and the page that they work on.
class Device {
public:
  const hsa_agent_t agent;

  explicit Device(hsa_agent_t agent = all_gpus().at(0)) : agent(agent) {
    char target[64];
    CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_NAME, target));
    uint64_t twin_size; // see EMBED()
    memcpy(&twin_size, code_end, sizeof twin_size);
    bool is_twin = twin_size && !strcmp(target, "gfx942");
    hsa_code_object_reader_t reader;
    CHECK(hsa_code_object_reader_create_from_memory(is_twin ? code_end + sizeof twin_size : code,
                                                    is_twin ? twin_size : code_end - code, &reader));
    CHECK(hsa_executable_create_alt(HSA_PROFILE_BASE, HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT, nullptr, &executable));
    CHECK(hsa_executable_load_agent_code_object(executable, agent, reader, nullptr, nullptr));
    CHECK(hsa_executable_freeze(executable, nullptr));

    hsa_region_t region{};
    auto find_kernarg = [](hsa_region_t candidate, void *out) {
      uint32_t flags = 0;
      hsa_region_get_info(candidate, HSA_REGION_INFO_GLOBAL_FLAGS, &flags);
      if (flags & HSA_REGION_GLOBAL_FLAG_KERNARG) *static_cast<hsa_region_t *>(out) = candidate;
      return HSA_STATUS_SUCCESS;
    };
    CHECK(hsa_agent_iterate_regions(agent, find_kernarg, &region));
    CHECK(hsa_memory_allocate(region, sizeof *page, reinterpret_cast<void **>(&page)));
    *page = {};
    page->arguments[0] = page->words;
  }

  // A dispatch of one work-item.
  Packet dispatch(const std::string &kernel, hsa_signal_t done = {}) const {
    Packet packet{};
    hsa_executable_symbol_t symbol;
    CHECK(hsa_executable_get_symbol_by_name(executable, (kernel + ".kd").c_str(), &agent, &symbol));
    CHECK(hsa_executable_symbol_get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT, &packet.kernel_object));
    packet.header = HSA_PACKET_TYPE_KERNEL_DISPATCH | 1 << HSA_PACKET_HEADER_BARRIER |
                    HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE |
                    HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE;
    packet.setup = packet.workgroup_size_x = packet.workgroup_size_y = packet.workgroup_size_z = 1;
    packet.grid_size_x = packet.grid_size_y = packet.grid_size_z = 1;
    packet.kernarg_address = page->arguments;
    packet.completion_signal = done;
    return packet;
  }

  unsigned count() const { return __atomic_load_n(page->words, __ATOMIC_ACQUIRE); }
  void open_gates() { expect_to_meet(1); }
  void expect_to_meet(unsigned kernels) { __atomic_store_n(page->words + 1, kernels, __ATOMIC_RELEASE); }

  void await_count(unsigned target) const {
    while (count() < target) usleep(200);
  }

private:
  hsa_executable_t executable;
  struct {
    void *arguments[256];
    unsigned words[2];
  } *page;
};

struct Queue {
  hsa_queue_t *hsa;

  explicit Queue(const Device &device, uint32_t slots = 64, hsa_queue_type32_t type = HSA_QUEUE_TYPE_MULTI) {
    CHECK(hsa_queue_create(device.agent, slots, type, nullptr, nullptr, UINT32_MAX, UINT32_MAX, &hsa));
  }

  explicit Queue(hsa_queue_t *made) : hsa(made) {}

  // What the device sees, whatever a tool tells the program.
  volatile amd_queue_t &real() const { return *reinterpret_cast<amd_queue_t *>(hsa); }

  // Returns the first slot, once the device has left all of them.
  uint64_t reserve(uint64_t slots = 1) {
    uint64_t first = hsa_queue_add_write_index_screlease(hsa, slots);
    while (first + slots > hsa_queue_load_read_index_scacquire(hsa) + hsa->size) usleep(200);
    return first;
  }

  void write(uint64_t index, const Packet &packet) {
    Packet &slot = static_cast<Packet *>(hsa->base_address)[index % hsa->size];
    memcpy(&slot.setup, &packet.setup, sizeof packet - sizeof packet.header);
    __atomic_store_n(&slot.header, packet.header, __ATOMIC_RELEASE);
  }

  void ring(uint64_t index) { hsa_signal_store_screlease(hsa->doorbell_signal, index); }

  // Not through the runtime, so no tool and no uprobe sees it.
  void ring_directly(uint64_t index) {
    auto *doorbell = reinterpret_cast<amd_signal_t *>(hsa->doorbell_signal.handle);
    __atomic_store_n(doorbell->hardware_doorbell_ptr, index, __ATOMIC_RELEASE);
  }

  void submit(const Packet &packet) {
    uint64_t index = reserve();
    write(index, packet);
    ring(index);
  }

  void run(Packet packet) {
    packet.completion_signal = new_signal(1);
    submit(packet);
    wait_for_zero(packet.completion_signal);
    CHECK(hsa_signal_destroy(packet.completion_signal));
  }
};
