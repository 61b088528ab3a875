// sim_profile STEP...: drives the real counter library and the runtime's PC sampling, and prints what they give.
// build: only 7.2
// build: link -lhsa-amd-aqlprofile64
#include "hsa_workload.h"
#include <algorithm>
#include <aqlprofile-sdk/aql_profile_v2.h>
#include <cerrno>
#include <fcntl.h>
#include <filesystem>
#include <functional>
#include <hsa/hsa_ext_amd.h>
#include <hsa/hsa_ven_amd_pc_sampling.h>
#include <map>
#include <set>
#include <sys/ioctl.h>
#include <unistd.h>
#include <vector>

EMBED(code, "sim_kernels.co");

static Gpu *gpu;
static hsa_agent_t agent;
static hsa_region_t host_region;
static hsa_kernel_dispatch_packet_t churn;
static aqlprofile_agent_handle_t chip;
static aqlprofile_handle_t profile;
static aqlprofile_pmc_aql_packets_t packets;
static hsa_ven_amd_pcs_t sampler;
static std::vector<perf_sample_snapshot_v1_t> samples;
static size_t lost;

template <class Packet> static void submit(Packet packet, uint16_t type) {
  packet.header = HSA_PACKET_TYPE_INVALID;
  packet.completion_signal = new_signal(1);
  uint64_t index = gpu->reserve(1);
  Packet *slot = (Packet *)gpu->queue->base_address + index % gpu->queue->size;
  *slot = packet;
  __atomic_store_n(&slot->header, type, __ATOMIC_RELEASE);
  gpu->ring(index);
  wait_for_zero(packet.completion_signal);
}

static uint32_t property(int attribute) {
  uint32_t value = 0;
  CHECK(hsa_agent_get_info(agent, hsa_agent_info_t(attribute), &value));
  return value;
}

static void set_up() {
  gpu = new Gpu(code, code_end);
  CHECK(hsa_amd_queue_get_info(gpu->queue, HSA_AMD_QUEUE_INFO_AGENT, &agent));
  auto find_region = [](hsa_region_t region, void *) {
    uint32_t flags = 0;
    hsa_region_get_info(region, HSA_REGION_INFO_GLOBAL_FLAGS, &flags);
    if (flags & HSA_REGION_GLOBAL_FLAG_KERNARG) host_region = region;
    return HSA_STATUS_SUCCESS;
  };
  CHECK(hsa_agent_iterate_regions(agent, find_region, nullptr));
  // One work-item runs first, for its packet. Each later run has 180 workgroups of a wave and a half.
  hsa_signal_t done = new_signal(1);
  gpu->launch("churn", done);
  wait_for_zero(done);
  churn = *(hsa_kernel_dispatch_packet_t *)gpu->queue->base_address;
  churn.workgroup_size_x = 96;
  churn.grid_size_x = 96 * 180;

  static char name[64];
  CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_NAME, name));
  aqlprofile_agent_info_t info = {name, property(HSA_AMD_AGENT_INFO_NUM_XCC),
                                  property(HSA_AMD_AGENT_INFO_NUM_SHADER_ENGINES),
                                  property(HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT),
                                  property(HSA_AMD_AGENT_INFO_NUM_SHADER_ARRAYS_PER_SE)};
  CHECK(aqlprofile_register_agent(&chip, &info));
}

// The list has BLOCK:EVENT:INSTANCES:FLAGS for each counter, with commas between.
static void start_counters(const char *list) {
  std::vector<aqlprofile_pmc_event_t> events;
  for (unsigned block, id, instances, flags, length;
       sscanf(list, "%u:%u:%u:%u%n", &block, &id, &instances, &flags, &length) == 4; list += length + !!list[length])
    for (unsigned i = 0; i < instances; i++) events.push_back({i, id, {flags}, hsa_ven_amd_aqlprofile_block_name_t(block)});
  auto allocate = [](void **out, uint64_t size, aqlprofile_buffer_desc_flags_t, void *) {
    return hsa_memory_allocate(host_region, size, out);
  };
  auto release = [](void *buffer, void *) { hsa_memory_free(buffer); };
  auto copy = [](void *to, const void *from, size_t size, void *) { return memcpy(to, from, size), HSA_STATUS_SUCCESS; };
  CHECK(aqlprofile_pmc_create_packets(&profile, &packets, {chip, events.data(), uint32_t(events.size())}, allocate,
                                      release, copy, nullptr));
  submit(packets.start_packet, HSA_PACKET_TYPE_VENDOR_SPECIFIC);
}

static void read_counters(const char *) {
  submit(packets.read_packet, HSA_PACKET_TYPE_VENDOR_SPECIFIC);
  submit(packets.stop_packet, HSA_PACKET_TYPE_VENDOR_SPECIFIC);
  auto print = [](aqlprofile_pmc_event_t event, uint64_t, uint64_t value, void *) {
    printf("counter %d:%u:%u %lu\n", event.block_name, event.event_id, event.flags.raw, value);
    return HSA_STATUS_SUCCESS;
  };
  CHECK(aqlprofile_pmc_iterate_data(profile, print, nullptr));
}

static void lock(const char *gpu_id) {
  uint32_t arguments[10] = {0, 0, uint32_t(atoi(gpu_id)), 1, 1};
  printf("lock %d\n", ioctl(open("/dev/kfd", O_RDWR | O_CLOEXEC), _IOWR('K', 0x86, arguments), arguments) ? errno : 0);
}

static void list_methods(const char *) {
  auto print = [](const hsa_ven_amd_pcs_configuration_t *mode, void *) {
    printf("method %d %zu\n", mode->method, mode->min_interval);
    return HSA_STATUS_SUCCESS;
  };
  printf("list %#x\n", hsa_ven_amd_pcs_iterate_configuration(agent, print, nullptr));
}

// Takes METHOD:INTERVAL:BYTES.
static void create_sampler(const char *setting) {
  unsigned method, interval, bytes;
  CHECK(sscanf(setting, "%u:%u:%u", &method, &interval, &bytes) != 3);
  auto receive = [](void *, size_t size, size_t missed, hsa_ven_amd_pcs_data_copy_callback_t copy, void *source) {
    size_t before = samples.size();
    samples.resize(before + size / sizeof samples[0]);
    CHECK(copy(source, size, samples.data() + before));
    lost += missed;
  };
  printf("create %#x\n", hsa_ven_amd_pcs_create(agent, hsa_ven_amd_pcs_method_kind_t(method),
                                                hsa_ven_amd_pcs_units_t(method), interval, 1000, bytes, receive,
                                                nullptr, &sampler));
}

// The runtime's new reader thread finds the last stop in its signal, and ends. If samples came first, it would stay.
static void restart_without_reader(const char *) {
  auto threads = [] { return std::set<std::filesystem::path>(std::filesystem::directory_iterator("/proc/self/task"), {}); };
  const auto before = threads();
  CHECK(hsa_ven_amd_pcs_start(sampler));
  for (auto now = threads(); !std::includes(before.begin(), before.end(), now.begin(), now.end()); now = threads())
    usleep(1000);
}

// Prints each sample's ring slot, its distance from the kernel's entry, its XCC and its snapshot.
static void flush(const char *) {
  CHECK(hsa_ven_amd_pcs_flush(sampler));
  uint64_t doorbell, descriptor[8];
  CHECK(hsa_amd_queue_get_info(gpu->queue, HSA_AMD_QUEUE_INFO_DOORBELL_ID, &doorbell));
  CHECK(hsa_memory_copy(descriptor, (void *)churn.kernel_object, sizeof descriptor));
  for (auto &sample : samples) {
    CHECK(sample.correlation_id >> 32 != (doorbell >> 3 & 0x3ff));
    printf("sample %u %lu %u %u\n", uint32_t(sample.correlation_id), sample.pc - churn.kernel_object - descriptor[2],
           sample.chiplet | sample.reserved << 3, sample.perf_snapshot_data);
  }
  printf("lost %zu\n", lost);
  samples.clear();
  lost = 0;
}

int main(int argc, char **argv) {
  const std::map<std::string, std::function<void(const char *)>> steps = {
      {"count", start_counters},
      {"read", read_counters},
      {"lock", lock},
      {"list", list_methods},
      {"create", create_sampler},
      {"flush", flush},
      {"start", [](auto) { printf("start %#x\n", hsa_ven_amd_pcs_start(sampler)); }},
      {"restart", restart_without_reader},
      {"stop", [](auto) { printf("stop %#x\n", hsa_ven_amd_pcs_stop(sampler)); }},
      {"destroy", [](auto) { CHECK(hsa_ven_amd_pcs_destroy(sampler)); }},
      {"run", [](auto) { submit(churn, HSA_PACKET_TYPE_KERNEL_DISPATCH); }},
      {"shell", [](auto command) { CHECK(system(command)); }},
  };
  set_up();
  for (int i = 1; i < argc; i++) {
    size_t length = strcspn(argv[i], "=");
    steps.at({argv[i], length})(argv[i] + length + !!argv[i][length]);
    fflush(stdout);
  }
}
