// A target for injected faults: runs the kernel `count`, copies 1 MiB with a copy engine, and allocates memory.
// It sleeps until each is done, while a second thread polls the signal. Each line says what happened, and when.
#include "hsa_workload.h"
#include <ctime>
#include <hsa/hsa_ext_amd.h>
#include <thread>

EMBED(code, "sim_kernels.co");

constexpr size_t MIB = 1 << 20;

static void say(const std::string &what) {
  timespec now;
  clock_gettime(CLOCK_BOOTTIME, &now);
  printf("%s %ld\n", what.c_str(), now.tv_sec * 1000000000 + now.tv_nsec);
  fflush(stdout);
}

static void await(const std::string &what, hsa_signal_t done) {
  std::thread poller([&] {
    while (hsa_signal_load_scacquire(done)) usleep(1000);
    say(what + "-signalled");
  });
  wait_for_zero(done);
  say(what + "-woke");
  poller.join();
}

// The first agent of a kind, and its first pool.
struct Device {
  hsa_device_type_t type;
  hsa_agent_t agent{};
  hsa_amd_memory_pool_t pool{};

  explicit Device(hsa_device_type_t wanted) : type(wanted) {
    auto take_agent = [](hsa_agent_t agent, void *self) {
      hsa_device_type_t type;
      CHECK(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
      static_cast<Device *>(self)->agent = agent;
      return type == static_cast<Device *>(self)->type ? HSA_STATUS_INFO_BREAK : HSA_STATUS_SUCCESS;
    };
    auto take_pool = [](hsa_amd_memory_pool_t pool, void *self) {
      static_cast<Device *>(self)->pool = pool;
      return HSA_STATUS_INFO_BREAK;
    };
    hsa_iterate_agents(take_agent, this);
    hsa_amd_agent_iterate_memory_pools(agent, take_pool, this);
  }

  void *allocate(size_t size) {
    void *buffer;
    CHECK(hsa_amd_memory_pool_allocate(pool, size, 0, &buffer));
    return buffer;
  }
};

int main() {
  Gpu gpu(code, code_end);
  Device host(HSA_DEVICE_TYPE_CPU), device(HSA_DEVICE_TYPE_GPU);
  void *from = host.allocate(MIB), *to = device.allocate(MIB);
  CHECK(hsa_amd_agents_allow_access(1, &device.agent, nullptr, from));
  hsa_signal_t ran = new_signal(1), copied = new_signal(1);
  ready();

  gpu.launch("count", ran);
  await("kernel", ran);
  CHECK(hsa_amd_memory_async_copy(to, device.agent, from, host.agent, MIB, 0, nullptr, copied));
  await("copy", copied);
  device.allocate(64 * MIB);
  say("allocated");
  return verdict(*gpu.counter == 1);
}
