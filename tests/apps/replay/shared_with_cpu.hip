// shared_with_cpu SCENARIO: kernels and a CPU that use the same memory, in ways that a careless replay would spoil.
// build: only 7.2
// build: link -lhsa-runtime64
#include "hip_workload.h"
#include <array>
#include <atomic>
#include <cassert>
#include <cstring>
#include <dlfcn.h>
#include <functional>
#include <hsa/amd_hsa_signal.h>
#include <map>
#include <string>
#include <thread>

constexpr unsigned LAUNCHES = 4;
constexpr uintptr_t MASK = 0x5a5a5a5a5a5a5a5a;

struct __attribute__((packed)) Packed {
  char tag;
  unsigned *box;
};

__device__ unsigned *box_variable;
__constant__ unsigned *box_constant;

// Long enough for the host to act meanwhile.
__device__ void linger() {
  for (unsigned i = 0; i < 60000; i++) asm volatile("s_nop 0");
}
__device__ void post(unsigned *box) {
  atomicAdd_system(box, 1);
  linger();
}

extern "C" __global__ void step(unsigned *box) { post(box); }
extern "C" __global__ void step_from_one(unsigned *boxes) { post(boxes + 1); }
extern "C" __global__ void step_at(unsigned *base, ptrdiff_t offset) { post(base + offset); }
extern "C" __global__ void step_through(unsigned ***table) { post(**table); }
extern "C" __global__ void step_packed(Packed *packed) { post(packed->box); }
extern "C" __global__ void step_variable() { post(box_variable); }
extern "C" __global__ void step_constant() { post(box_constant); }
extern "C" __global__ void step_masked(uintptr_t masked) { post((unsigned *)(masked ^ MASK)); }
extern "C" __global__ void step_asserting(unsigned *x) {
  assert(*x < 1000);
  *x += 1;
}
extern "C" __global__ void step_when_told(unsigned *x) {
  __hip_atomic_fetch_add(x, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
  while (__hip_atomic_load(x + 1, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM) != *x) {}
  x[2] += 1;
}
// Adds whatever the CPU has left in the inbox to a total.
extern "C" __global__ void step_consuming(unsigned *x) {
  post(x);
  x[2] += 1 + atomicExch(x + 1, 0);
}
extern "C" __global__ void step_slowly_with_time(unsigned *x) {
  post(x);
  x[32] = __builtin_amdgcn_s_memrealtime();
}
// Each run clears one of three words, or none.
extern "C" __global__ void step_picking(unsigned *x) { x[(unsigned)(__builtin_amdgcn_s_memrealtime() % 5)] = 0; }
// As where threads race for places, each run writes somewhere else.
extern "C" __global__ void step_anywhere(unsigned *x, unsigned count) {
  x[(unsigned)(__builtin_amdgcn_s_memrealtime() % count)] += 1;
}
// As with sums of floats in any order, each run writes another value.
extern "C" __global__ void step_with_time(unsigned *x) {
  x[0] += 1;
  x[1] = __builtin_amdgcn_s_memrealtime();
}

template <typename T> static T *on_device(const T &value) {
  T *copy;
  CHECK(hipMalloc(&copy, sizeof value));
  CHECK(hipMemcpy(copy, &value, sizeof value, hipMemcpyHostToDevice));
  return copy;
}

static void repeat(const std::function<void()> &launch) {
  for (unsigned i = 0; i < LAUNCHES; i++) {
    launch();
    CHECK(hipDeviceSynchronize());
  }
}

// A thread takes each message out at once, so the box is empty again when its kernel ends.
static bool delivered_once(unsigned *box, const std::function<void()> &launch) {
  std::atomic<bool> is_over{false};
  unsigned received = 0;
  std::thread reader([&] {
    for (; !is_over; usleep(100)) received += __atomic_exchange_n(box, 0, __ATOMIC_SEQ_CST);
  });
  repeat(launch);
  is_over = true;
  reader.join();
  return received + *box == LAUNCHES;
}

static bool mailbox(const std::string &way) {
  unsigned *box = host_zeros(1024);
  unsigned ***table = on_device(on_device(box));
  Packed *packed = on_device(Packed{'p', box});
  if (way == "argument") return delivered_once(box, [&] { step<<<1, 1>>>(box); });
  if (way == "from-one") return delivered_once(box, [&] { step_from_one<<<1, 1>>>(box - 1); });
  if (way == "offset") {
    unsigned *base = device_zeros(1);
    return delivered_once(box, [&] { step_at<<<1, 1>>>(base, box - base); });
  }
  if (way == "memory") return delivered_once(box, [&] { step_through<<<1, 1>>>(table); });
  if (way == "packed") return delivered_once(box, [&] { step_packed<<<1, 1>>>(packed); });
  if (way == "variable") {
    CHECK(hipMemcpyToSymbol(HIP_SYMBOL(box_variable), &box, sizeof box));
    return delivered_once(box, [&] { step_variable<<<1, 1>>>(); });
  }
  CHECK(hipMemcpyToSymbol(HIP_SYMBOL(box_constant), &box, sizeof box));
  return delivered_once(box, [&] { step_constant<<<1, 1>>>(); });
}

static bool registered_mailbox() {
  auto box = (unsigned *)memset(aligned_alloc(4096, 4096), 0, 4096);
  void *alias;
  CHECK(hipHostRegister(box, 4096, hipHostRegisterMapped));
  CHECK(hipHostGetDevicePointer(&alias, box, 0));
  return delivered_once(box, [&] { step<<<1, 1>>>((unsigned *)alias); });
}

static bool signal_by_handle() {
  CHECK(hipInit(0));
  hsa_signal_t signal;
  CHECK(hsa_signal_create(0, 0, nullptr, &signal));
  unsigned ***table = on_device(on_device((unsigned *)&((amd_signal_t *)signal.handle)->value));
  repeat([&] { step_through<<<1, 1>>>(table); });
  return hsa_signal_load_scacquire(signal) == LAUNCHES;
}

static bool masked(unsigned *x) {
  repeat([&] { step_masked<<<1, 1>>>((uintptr_t)x ^ MASK); });
  return all_equal(x, 1, LAUNCHES);
}

// Launches a step on `x`, and returns once it has begun.
static void begin_step(void (*kernel)(unsigned *), unsigned *x, unsigned launch) {
  kernel<<<1, 1>>>(x);
  while (*(volatile unsigned *)x != launch) usleep(100);
}

// The CPU stores straight into the GPU's memory, as UCX does with short messages.
static bool stores(void (*kernel)(unsigned *), bool is_same_buffer) {
  unsigned *x = device_zeros(64);
  unsigned *target = is_same_buffer ? x + 1 : device_zeros(64);
  for (unsigned launch = 1; launch <= LAUNCHES; launch++) {
    begin_step(kernel, x, launch);
    ((volatile unsigned *)target)[launch] = 7;
    CHECK(hipDeviceSynchronize());
  }
  return all_equal(x, 1, LAUNCHES) && all_equal(target + 1, LAUNCHES, 7);
}

static bool consumed() {
  unsigned *x = device_zeros(3);
  begin_step(step_consuming, x, 1);
  ((volatile unsigned *)x)[1] = 7;
  CHECK(hipDeviceSynchronize());
  for (unsigned launch = 1; launch < LAUNCHES; launch++) step_consuming<<<1, 1>>>(x);
  return all_equal(x + 2, 1, LAUNCHES + 7);
}

static bool picking() {
  bool is_right = true;
  for (unsigned launch = 0; launch < LAUNCHES; launch++) {
    auto x = (unsigned *)on_device(std::array<unsigned, 5>{1, 1, 1, 0, 0});
    step_picking<<<1, 1>>>(x);
    const std::vector<unsigned> left = fetch(x, 5);
    is_right &= std::count(left.begin(), left.end(), 1) >= 2;
  }
  return is_right;
}

// The CPU reads what it has stored, so not even a store that is undone for a moment would go unnoticed.
static bool counting() {
  unsigned *x = device_zeros(64);
  unsigned count = 0;
  for (unsigned launch = 1; launch <= LAUNCHES; launch++) {
    for (step<<<1, 1>>>(x); hipStreamQuery(nullptr) == hipErrorNotReady; usleep(100), count++) {
      ((volatile unsigned *)x)[32] = ((volatile unsigned *)x)[32] + 1;
    }
  }
  return all_equal(x, 1, LAUNCHES) && all_equal(x + 32, 1, count);
}

// The CPU tells each kernel only once to go on.
static bool telling() {
  unsigned *x = device_zeros(3);
  for (unsigned launch = 1; launch <= LAUNCHES; launch++) {
    step_when_told<<<1, 1>>>(x);
    while (*(volatile unsigned *)x != launch) usleep(100);
    ((volatile unsigned *)x)[1] = launch;
    CHECK(hipDeviceSynchronize());
  }
  return all_equal(x, 3, LAUNCHES);
}

static bool racing() {
  constexpr unsigned COUNT = 1000003;
  unsigned *x = device_zeros(COUNT);
  repeat([&] { step_anywhere<<<1, 1>>>(x, COUNT); });
  unsigned total = 0;
  for (unsigned value : fetch(x, COUNT)) total += value;
  return total == LAUNCHES;
}

// Its pinned buffer, and even a pointer to that on the GPU, are out of the kernel's reach.
static bool ordinary(void (*kernel)(unsigned *)) {
  unsigned *x = device_zeros(2);
  unsigned *pinned = host_zeros(2);
  on_device(pinned);
  repeat([&] {
    CHECK(hipMemcpyAsync(x, pinned, 8, hipMemcpyHostToDevice));
    kernel<<<1, 1>>>(x);
    CHECK(hipMemcpyAsync(pinned, x, 8, hipMemcpyDeviceToHost));
  });
  return *pinned == LAUNCHES;
}

int main(int argc, char **argv) {
  std::map<std::string, std::function<bool()>> scenarios = {
      {"mailbox", [&] { return mailbox(argv[2]); }},
      {"registered", registered_mailbox},
      {"signal", signal_by_handle},
      {"masked-host", [] { return masked(host_zeros(1)); }},
      {"masked-device", [] { return masked(device_zeros(1)); }},
      {"stores-elsewhere", [] { return stores(step, false); }},
      {"stores-beside", [] { return stores(step, true); }},
      {"stores-amid-time", [] { return stores(step_slowly_with_time, true); }},
      {"consumed", consumed},
      {"picking", picking},
      {"counting", counting},
      {"telling", telling},
      {"racing", racing},
      {"asserting", [] { return ordinary(step_asserting); }},
      {"timed", [] { return ordinary(step_with_time); }},
      {"loading", [&] { return dlopen(argv[2], RTLD_NOW) && ordinary(step_with_time); }},
  };
  return verdict(scenarios.at(argv[1])());
}
