// replay SCENARIO: kernels whose effect shows how often they ran, amid whatever else a program may be doing.
// build: only 7.2
#include "hip_workload.h"
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <functional>
#include <hip/hip_ext.h>
#include <map>
#include <string>
#include <thread>

constexpr unsigned COUNT = 256;
constexpr size_t BYTES = COUNT * sizeof(unsigned);

__device__ unsigned variable[COUNT];

extern "C" __global__ void step(unsigned *x) { x[threadIdx.x] += 1; }
extern "C" __global__ void step_variable() { variable[threadIdx.x] += 1; }
extern "C" __global__ void step_through(unsigned **x) { (*x)[threadIdx.x] += 1; }
extern "C" __global__ void step_with_scratch(unsigned *x, unsigned at) {
  volatile unsigned local[64];
  for (unsigned i = 0; i < 64; i++) local[i] = i;
  x[threadIdx.x] += local[at];
}
// It takes long enough for other work to come while it is replayed.
extern "C" __global__ void step_slowly(unsigned *x, unsigned rounds) {
  for (unsigned i = 0; i < rounds; i++) asm volatile("s_nop 0");
  x[threadIdx.x] += 1;
}
extern "C" __global__ void step_aloud(unsigned *x) {
  if (x[threadIdx.x]++, threadIdx.x == 0) printf("step %u\n", x[0]);
}
extern "C" __global__ void bystander(unsigned *x) { x[threadIdx.x] += 1; }
extern "C" __global__ void ncclDevKernel_step(unsigned *x) { x[threadIdx.x] += 1; }
// Each of two kernels raises its own flag, and waits for the other's.
extern "C" __global__ void meet(unsigned *flags, unsigned own, unsigned *x) {
  __hip_atomic_store(flags + own, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
  while (!__hip_atomic_load(flags + !own, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM)) {}
  x[threadIdx.x] += 1;
}

static void launch_step(unsigned *x, hipStream_t stream = nullptr) { step<<<1, COUNT, 0, stream>>>(x); }
static void launch_slow_step(unsigned *x, hipStream_t stream) { step_slowly<<<1, COUNT, 0, stream>>>(x, 20000); }

static bool ends_as(const unsigned *x, unsigned value) {
  CHECK(hipDeviceSynchronize());
  return all_equal(x, COUNT, value);
}

static bool stepped_thrice(unsigned *x, hipStream_t stream = nullptr) {
  for (int i = 0; i < 3; i++) launch_step(x, stream);
  return ends_as(x, 3);
}

static bool plain() { return stepped_thrice(device_zeros(COUNT)); }

static bool variables() {
  for (int i = 0; i < 3; i++) step_variable<<<1, COUNT>>>();
  void *address;
  CHECK(hipGetSymbolAddress(&address, HIP_SYMBOL(variable)));
  return ends_as((unsigned *)address, 3);
}

static bool through_a_stored_pointer(unsigned *x) {
  auto cell = (unsigned **)device_zeros(2);
  CHECK(hipMemcpy(cell, &x, sizeof x, hipMemcpyHostToDevice));
  for (int i = 0; i < 3; i++) step_through<<<1, COUNT>>>(cell);
  return ends_as(x, 3);
}

static unsigned *zeroed(void *x) {
  CHECK(hipMemcpy(x, std::vector<unsigned>(COUNT).data(), BYTES, hipMemcpyHostToDevice));
  return (unsigned *)x;
}

static bool pooled() {
  void *x;
  CHECK(hipMallocAsync(&x, BYTES, nullptr));
  return stepped_thrice(zeroed(x));
}

static bool mapped() {
  hipMemAllocationProp kind{.type = hipMemAllocationTypePinned, .location = {hipMemLocationTypeDevice, 0}};
  hipMemAccessDesc access{kind.location, hipMemAccessFlagsProtReadWrite};
  hipMemGenericAllocationHandle_t handle;
  size_t bytes;
  void *x;
  CHECK(hipMemGetAllocationGranularity(&bytes, &kind, hipMemAllocationGranularityMinimum));
  CHECK(hipMemCreate(&handle, bytes, &kind, 0));
  CHECK(hipMemAddressReserve(&x, bytes, 0, nullptr, 0));
  CHECK(hipMemMap(x, bytes, 0, handle, 0));
  CHECK(hipMemSetAccess(x, bytes, &access, 1));
  return stepped_thrice(zeroed(x));
}

static bool scratch() {
  unsigned *x = device_zeros(COUNT);
  for (int i = 0; i < 3; i++) step_with_scratch<<<1, COUNT>>>(x, 1);
  return ends_as(x, 3);
}

static bool graph() {
  unsigned *x = device_zeros(COUNT), *y = device_zeros(COUNT);
  hipStream_t stream = new_stream();
  hipGraph_t graph;
  hipGraphExec_t executable;
  CHECK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
  for (int i = 0; i < 3; i++) launch_step(x, stream), bystander<<<1, COUNT, 0, stream>>>(y);
  CHECK(hipStreamEndCapture(stream, &graph));
  CHECK(hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0));
  CHECK(hipGraphLaunch(executable, stream));
  return ends_as(x, 3) && ends_as(y, 3);
}

// Calls `meanwhile` again and again while three slow steps run. Returns how often.
static unsigned beside_slow_steps(const std::function<void(unsigned)> &meanwhile) {
  unsigned *x = device_zeros(COUNT), calls = 0;
  hipStream_t stream = new_stream();
  for (int i = 0; i < 3; i++) launch_slow_step(x, stream);
  do meanwhile(calls++);
  while (hipStreamQuery(stream) == hipErrorNotReady);
  return ends_as(x, 3) ? calls : 0;
}

// Each launch has other arguments, which the CPU writes in the midst of a replay.
static bool other_stream() {
  constexpr unsigned PARTS = 4096;
  unsigned *y = device_zeros(PARTS * COUNT);
  hipStream_t stream = new_stream();
  unsigned calls = beside_slow_steps([&](unsigned call) {
    usleep(15000);
    bystander<<<1, COUNT, 0, stream>>>(y + call * COUNT);
    CHECK(hipStreamSynchronize(stream));
  });
  return calls && all_equal(y, calls * COUNT, 1);
}

static bool new_streams() {
  unsigned *y = device_zeros(COUNT);
  unsigned calls = beside_slow_steps([&](unsigned) {
    hipStream_t stream = new_stream();
    bystander<<<1, COUNT, 0, stream>>>(y);
    CHECK(hipStreamSynchronize(stream));
    CHECK(hipStreamDestroy(stream));
  });
  return calls && ends_as(y, calls);
}

// The large one goes through a copy engine, and the small one through HIP's staging buffer. The kernel waits out the replay.
static bool uploads() {
  constexpr size_t MOST = 1 << 18;
  unsigned *large = device_zeros(MOST), *small = device_zeros(COUNT), *pinned = host_zeros(MOST);
  hipStream_t stream = new_stream();
  bool kept = true;
  return beside_slow_steps([&](unsigned call) {
    std::vector<unsigned> pageable(COUNT, call + 1);
    unsigned down[2];
    usleep(15000);
    CHECK(hipMemcpyAsync(large, pinned, MOST * 4, hipMemcpyHostToDevice, stream));
    CHECK(hipMemcpyAsync(small, pageable.data(), BYTES, hipMemcpyHostToDevice, stream));
    bystander<<<1, COUNT, 0, stream>>>(large);
    CHECK(hipMemcpyAsync(down, large, 4, hipMemcpyDeviceToHost, stream));
    CHECK(hipMemcpyAsync(down + 1, small, 4, hipMemcpyDeviceToHost, stream));
    CHECK(hipStreamSynchronize(stream));
    kept &= down[0] == 1 && down[1] == call + 1;
  }) && kept;
}

// Another stream's kernel and a large copy both wait for the held kernel.
static bool dependents() {
  constexpr size_t MOST = 1 << 18;
  unsigned *x = device_zeros(MOST), *host = host_zeros(MOST);
  hipStream_t first = new_stream(), second = new_stream(), third = new_stream();
  hipEvent_t stepped;
  CHECK(hipEventCreate(&stepped));
  for (int i = 0; i < 3; i++) launch_slow_step(x, first);
  CHECK(hipEventRecord(stepped, first));
  CHECK(hipStreamWaitEvent(second, stepped));
  CHECK(hipMemcpyAsync(host, x, MOST * 4, hipMemcpyDeviceToHost, second));
  CHECK(hipStreamWaitEvent(third, stepped));
  bystander<<<1, COUNT, 0, third>>>(x + COUNT);
  return ends_as(x, 3) && ends_as(x + COUNT, 1) && host[0] == 3;
}

// Up, step and down on one stream. gfx90a refuses the engine that HIP first asks for to copy down.
static bool pipeline() {
  constexpr size_t ROW = 4096, ROWS = 16;
  unsigned *x = device_zeros(ROW * ROWS), *host = host_zeros(ROW * ROWS);
  hipStream_t stream = new_stream();
  for (int i = 0; i < 3; i++) {
    CHECK(hipMemcpyAsync(x, host, ROW * ROWS * 4, hipMemcpyHostToDevice, stream));
    launch_step(x, stream);
    if (i == 1) CHECK(hipMemcpy2DAsync(host, ROW * 4, x, ROW * 4, ROW * 2, ROWS, hipMemcpyDeviceToHost, stream));
    else CHECK(hipMemcpyAsync(host, x, ROW * ROWS * 4, hipMemcpyDeviceToHost, stream));
  }
  return ends_as(x, 3) && host[0] == 3;
}

// Prints the nanoseconds between events around one launch, and between those that another carries itself.
static bool events() {
  unsigned *x = device_zeros(COUNT);
  hipEvent_t marks[4];
  for (auto &mark : marks) CHECK(hipEventCreate(&mark));
  launch_slow_step(x, nullptr);
  CHECK(hipEventRecord(marks[0]));
  launch_slow_step(x, nullptr);
  CHECK(hipEventRecord(marks[1]));
  hipExtLaunchKernelGGL(step_slowly, 1, COUNT, 0, nullptr, marks[2], marks[3], 0, x, 20000);
  CHECK(hipDeviceSynchronize());
  for (int first : {0, 2}) {
    float milliseconds;
    CHECK(hipEventElapsedTime(&milliseconds, marks[first], marks[first + 1]));
    printf("%.0f\n", milliseconds * 1e6);
  }
  return ends_as(x, 3);
}

static bool two_gpus() {
  std::atomic<int> ready{0}, right{0};
  auto work = [&](int gpu) {
    CHECK(hipSetDevice(gpu));
    unsigned *x = device_zeros(COUNT);
    for (ready++; ready < 2;) {}
    for (int i = 0; i < 3; i++) launch_slow_step(x, nullptr);
    right += ends_as(x, 3);
  };
  std::thread other(work, 1);
  work(0), other.join();
  return right == 2;
}

// The program holds `megabytes` that it does not use.
static bool large(size_t megabytes) {
  void *ballast;
  CHECK(hipMalloc(&ballast, megabytes << 20));
  return plain();
}

static bool registered() {
  auto x = (unsigned *)aligned_alloc(4096, 4096);
  void *alias;
  memset(x, 0, 4096);
  CHECK(hipHostRegister(x, 4096, hipHostRegisterMapped));
  CHECK(hipHostGetDevicePointer(&alias, x, 0));
  return stepped_thrice((unsigned *)alias);
}

static bool signalled() {
  unsigned *value;
  CHECK(hipExtMallocWithFlags((void **)&value, 8, hipMallocSignalMemory));
  *value = 0;
  for (int i = 0; i < 3; i++) step<<<1, 1>>>(value);
  CHECK(hipDeviceSynchronize());
  return *value == 3;
}

static bool managed() {
  void *x;
  CHECK(hipMallocManaged(&x, BYTES));
  return stepped_thrice((unsigned *)memset(x, 0, BYTES));
}

static bool exported() {
  unsigned *x = device_zeros(COUNT);
  hipIpcMemHandle_t handle;
  CHECK(hipIpcGetMemHandle(&handle, x));
  return stepped_thrice(x);
}

static bool peer() {
  CHECK(hipSetDevice(1));
  unsigned *x = device_zeros(COUNT);
  CHECK(hipSetDevice(0));
  CHECK(hipDeviceEnablePeerAccess(1, 0));
  return stepped_thrice(x);
}

static bool printing() {
  unsigned *x = device_zeros(COUNT);
  for (int i = 0; i < 3; i++) step_aloud<<<1, COUNT>>>(x);
  return ends_as(x, 3);
}

static bool cooperative() {
  unsigned *x = device_zeros(COUNT);
  void *arguments[] = {&x};
  for (int i = 0; i < 3; i++) CHECK(hipLaunchCooperativeKernel((void *)step, 1, COUNT, arguments, 0, nullptr));
  return ends_as(x, 3);
}

static bool collective() {
  unsigned *x = device_zeros(COUNT);
  for (int i = 0; i < 3; i++) ncclDevKernel_step<<<1, COUNT>>>(x);
  return ends_as(x, 3);
}

static bool masked() {
  hipStream_t stream;
  uint32_t mask = 0xff;
  CHECK(hipExtStreamCreateWithCUMask(&stream, 1, &mask));
  return stepped_thrice(device_zeros(COUNT), stream);
}

static bool together() {
  unsigned *flags = device_zeros(2), *x = device_zeros(COUNT), *y = device_zeros(COUNT);
  meet<<<1, COUNT, 0, new_stream()>>>(flags, 0, x);
  meet<<<1, COUNT, 0, new_stream()>>>(flags, 1, y);
  return ends_as(x, 1) && ends_as(y, 1);
}

// HIP frees the memory under the lock that it also needs to say whose a buffer is.
static bool resetting() {
  void *buffer;
  for (int i = 0; i < 100; i++) CHECK(hipMalloc(&buffer, BYTES));
  for (int i = 0; i < 30; i++) step_variable<<<1, COUNT>>>();
  usleep(5000);
  CHECK(hipDeviceReset());
  return plain();
}

// Steps until it is interrupted.
static bool serving() {
  static volatile sig_atomic_t interrupted;
  signal(SIGINT, [](int) { interrupted = 1; });
  unsigned *x = device_zeros(COUNT), steps = 0;
  for (ready(); !interrupted; steps++) {
    launch_slow_step(x, nullptr);
    CHECK(hipDeviceSynchronize());
  }
  return ends_as(x, steps);
}

int main(int argc, char **argv) {
  std::map<std::string, std::function<bool()>> scenarios = {
      {"plain", plain}, {"variables", variables}, {"pooled", pooled}, {"mapped", mapped}, {"scratch", scratch},
      {"graph", graph}, {"streams", other_stream}, {"newcomers", new_streams},
      {"uploads", uploads}, {"dependents", dependents},
      {"events", events}, {"gpus", two_gpus}, {"registered", registered}, {"managed", managed},
      {"exported", exported}, {"peer", peer}, {"collective", collective}, {"masked", masked}, {"together", together},
      {"serving", serving}, {"printing", printing}, {"cooperative", cooperative}, {"resetting", resetting},
      {"pipeline", pipeline}, {"signalled", signalled},
      {"large", [&] { return large(int_arg(argc, argv, 2, 0)); }},
      {"indirect", [] { return through_a_stored_pointer(device_zeros(COUNT)); }},
      {"host", [] { return through_a_stored_pointer(host_zeros(COUNT)); }},
  };
  return verdict(scenarios.at(argv[1])());
}
