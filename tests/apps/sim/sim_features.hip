// What ordinary programs ask of HIP. Runs the parts that its arguments name, and prints each one's name when it passed.
#include "hip_workload.h"
#include <atomic>
#include <cstring>
#include <hip/hip_cooperative_groups.h>
#include <hip/hip_ext.h>
#include <map>
#include <numeric>
#include <string>
#include <sys/wait.h>

#define REQUIRE(condition) CHECK(!(condition))

extern "C" __global__ void add_one(unsigned *items) { items[blockIdx.x * blockDim.x + threadIdx.x] += 1; }

// Sets `mine`, and ends when someone else has set `theirs`.
extern "C" __global__ void meet(unsigned *mine, volatile unsigned *theirs) {
  atomicExch(mine, 1);
  while (!*theirs) {}
}

extern "C" __global__ void use_scratch(unsigned *items, unsigned pick) {
  volatile unsigned local[200];
  for (unsigned i = 0; i < 200; i++) local[i] = i + threadIdx.x;
  items[threadIdx.x] = local[pick] - threadIdx.x;
}

extern "C" __global__ void count_grid(unsigned *arrived, unsigned *seen) {
  atomicAdd(arrived, 1);
  cooperative_groups::this_grid().sync();
  seen[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(arrived, 0);
}

extern "C" __global__ void greet() {
  if (threadIdx.x % 64 == 0) printf("wave %d greets\n", int(blockIdx.x * 4 + threadIdx.x / 64));
}

static const char *program;

static void finish() { CHECK(hipDeviceSynchronize()); }

// HIP has four hardware queues, so streams that were left behind would make later ones share a queue.
struct Stream {
  hipStream_t handle = new_stream();
  ~Stream() { CHECK(hipStreamDestroy(handle)); }
  operator hipStream_t() const { return handle; }
};

static std::vector<unsigned> ramp(size_t count) {
  std::vector<unsigned> items(count);
  std::iota(items.begin(), items.end(), 0);
  return items;
}

// Adds one to 64 items that the host can reach at `items`, and a kernel at `on_device`.
static void check_shared(unsigned *items, unsigned *on_device) {
  std::fill_n(items, 64, 6);
  add_one<<<1, 64>>>(on_device);
  finish();
  REQUIRE(std::count(items, items + 64, 7) == 64);
}

static void copies() {
  // More than one packet of a copy engine can hold.
  std::vector<unsigned> large = ramp(3 << 19);
  unsigned *device = device_zeros(large.size());
  CHECK(hipMemcpy(device, large.data(), large.size() * 4, hipMemcpyHostToDevice));
  REQUIRE(fetch(device, large.size()) == large);
  CHECK(hipMemcpy(device, device + 1000, 400, hipMemcpyDeviceToDevice));
  CHECK(hipMemsetD32(device + 1, 9, 2));
  REQUIRE(fetch(device, 4) == (std::vector<unsigned>{1000, 9, 9, 1003}));
}

static void windows() {
  unsigned *host = host_zeros(4096), *device = device_zeros(4096);
  std::iota(host, host + 4096, 0);
  CHECK(hipMemcpy2D(device, 32 * 4, host + 1, 64 * 4, 5 * 4, 3, hipMemcpyHostToDevice));
  CHECK(hipMemset2D(device + 4, 32 * 4, 0, 4, 3));
  std::vector<unsigned> result = fetch(device, 4096);
  for (unsigned i = 0; i < 4096; i++) REQUIRE(result[i] == (i % 32 < 4 && i < 96 ? 1 + i / 32 * 64 + i % 32 : 0));

  CHECK(hipMemset(device, 0, 4096 * 4));
  hipMemcpy3DParms box = {};
  box.srcPtr = make_hipPitchedPtr(host, 16 * 4, 16, 16);
  box.srcPos = make_hipPos(4, 2, 3);
  box.dstPtr = make_hipPitchedPtr(device, 8 * 4, 8, 8);
  box.extent = make_hipExtent(3 * 4, 4, 5);
  box.kind = hipMemcpyHostToDevice;
  CHECK(hipMemcpy3D(&box));
  result = fetch(device, 4096);
  for (unsigned i = 0; i < 4096; i++) {
    unsigned x = i % 8, y = i / 8 % 8, z = i / 64;
    REQUIRE(result[i] == (x < 3 && y < 4 && z < 5 ? (z + 3) * 256 + (y + 2) * 16 + x + 1 : 0));
  }
}

static void events() {
  Stream first, second;
  unsigned *flags = host_zeros(2), *items = device_zeros(64);
  hipEvent_t start, stop;
  CHECK(hipEventCreate(&start));
  CHECK(hipEventCreateWithFlags(&stop, hipEventBlockingSync));
  CHECK(hipEventRecord(start, first));
  meet<<<1, 1, 0, first>>>(flags, flags + 1);
  CHECK(hipEventRecord(stop, first));
  CHECK(hipStreamWaitEvent(second, stop, 0));
  add_one<<<1, 64, 0, second>>>(items);
  std::atomic<bool> called{false};
  auto callback = [](hipStream_t, hipError_t, void *flag) { *static_cast<std::atomic<bool> *>(flag) = true; };
  CHECK(hipStreamAddCallback(second, callback, &called, 0));

  while (!__atomic_load_n(flags, __ATOMIC_ACQUIRE)) usleep(100);
  usleep(20000);
  REQUIRE(hipEventQuery(stop) == hipErrorNotReady && !called);
  __atomic_store_n(flags + 1, 1, __ATOMIC_RELEASE);
  CHECK(hipEventSynchronize(stop));
  while (!called) usleep(100);
  float milliseconds;
  CHECK(hipEventElapsedTime(&milliseconds, start, stop));
  REQUIRE(milliseconds >= 20 && all_equal(items, 64, 1));
}

// Two kernels wait for each other, and then a kernel for a copy.
static void concurrency() {
  Stream first, second;
  size_t count = 1 << 18;
  unsigned *flags = device_zeros(count), *ones = host_zeros(count);
  meet<<<1, 1, 0, first>>>(flags, flags + 1);
  meet<<<1, 1, 0, second>>>(flags + 1, flags);
  finish();
  std::fill_n(ones, count, 1);
  meet<<<1, 1, 0, first>>>(flags, flags + count - 1);
  CHECK(hipMemcpyAsync(flags, ones, count * 4, hipMemcpyHostToDevice, second));
  finish();
}

static void registered() {
  std::vector<unsigned> items(64);
  void *on_device;
  CHECK(hipHostRegister(items.data(), 64 * 4, hipHostRegisterMapped));
  CHECK(hipHostGetDevicePointer(&on_device, items.data(), 0));
  check_shared(items.data(), static_cast<unsigned *>(on_device));
  CHECK(hipHostUnregister(items.data()));
}

static void managed() {
  unsigned *items;
  CHECK(hipMallocManaged(&items, 4096));
  CHECK(hipMemPrefetchAsync(items, 4096, 0, nullptr));
  finish();
  check_shared(items, items);
  CHECK(hipFree(items));
}

static void capacity() {
  size_t before, during, after, total, size = size_t(1) << 30;
  void *buffer;
  CHECK(hipMemGetInfo(&before, &total));
  CHECK(hipMalloc(&buffer, size));
  CHECK(hipMemGetInfo(&during, &total));
  CHECK(hipFree(buffer));
  CHECK(hipMemGetInfo(&after, &total));
  REQUIRE(before - during == size && after >= before);
  REQUIRE(hipMalloc(&buffer, total + size) == hipErrorOutOfMemory);
  (void)hipGetLastError();
}

#if HIP_VERSION_MAJOR >= 6
static void pool() {
  Stream stream;
  for (size_t size : {4096, 64 << 20, 4096}) {
    unsigned *items;
    CHECK(hipMallocAsync(&items, size, stream));
    CHECK(hipMemsetAsync(items, 0, 256, stream));
    add_one<<<1, 64, 0, stream>>>(items);
    CHECK(hipStreamSynchronize(stream));
    REQUIRE(all_equal(items, 64, 1));
    CHECK(hipFreeAsync(items, stream));
  }
  finish();
}

// Maps one buffer at two addresses.
static void virtual_memory() {
  hipMemAllocationProp kind = {};
  kind.type = hipMemAllocationTypePinned;
  kind.location = {hipMemLocationTypeDevice, 0};
  hipMemAccessDesc access = {kind.location, hipMemAccessFlagsProtReadWrite};
  hipMemGenericAllocationHandle_t buffer;
  size_t size = 2 << 20;
  unsigned *views[2];
  CHECK(hipMemCreate(&buffer, size, &kind, 0));
  for (unsigned *&view : views) {
    CHECK(hipMemAddressReserve(reinterpret_cast<void **>(&view), size, 0, nullptr, 0));
    CHECK(hipMemMap(view, size, 0, buffer, 0));
    CHECK(hipMemSetAccess(view, size, &access, 1));
    add_one<<<1, 64>>>(view);
    finish();
  }
  REQUIRE(all_equal(views[1], 64, 2));
  for (unsigned *view : views) {
    CHECK(hipMemUnmap(view, size));
    CHECK(hipMemAddressFree(view, size));
  }
  CHECK(hipMemRelease(buffer));
}
#endif

static void cooperative() {
  unsigned *arrived = device_zeros(1), *seen = device_zeros(256);
  void *arguments[] = {&arrived, &seen};
  CHECK(hipLaunchCooperativeKernel(reinterpret_cast<void *>(count_grid), dim3(4), dim3(64), arguments, 0, nullptr));
  finish();
  REQUIRE(all_equal(seen, 256, 256));
}

static void cu_mask() {
  hipStream_t stream;
  uint32_t mask = 0xff00;
  unsigned *items = device_zeros(64);
  CHECK(hipExtStreamCreateWithCUMask(&stream, 1, &mask));
  add_one<<<1, 64, 0, stream>>>(items);
  CHECK(hipStreamSynchronize(stream));
  CHECK(hipStreamDestroy(stream));
  REQUIRE(all_equal(items, 64, 1));
}

static void scratch() {
  unsigned *items = device_zeros(64);
  for (unsigned pick : {150, 3}) {
    use_scratch<<<1, 64>>>(items, pick);
    REQUIRE(all_equal(items, 64, pick));
  }
}

static void scratch_on_streams() {
  Stream streams[3];
  unsigned *items = device_zeros(3 * 64);
  finish();
  for (int i = 0; i < 3; i++) use_scratch<<<1, 64, 0, streams[i]>>>(items + 64 * i, 9);
  finish();
  REQUIRE(all_equal(items, 3 * 64, 9));
}

// Takes 32 MiB to another buffer on the device, then 8 MiB of that to the host. The GPU must have less than 96.
static void tight() {
  size_t count = 8 << 20;
  unsigned *first, *second, *third;
  CHECK(hipMalloc(&first, count * 4));
  CHECK(hipMalloc(&second, count * 4));
  REQUIRE(hipMalloc(&third, count * 4) == hipErrorOutOfMemory);
  (void)hipGetLastError();
  std::vector<unsigned> items = ramp(count), back(count / 4);
  CHECK(hipMemcpy(first, items.data(), count * 4, hipMemcpyHostToDevice));
  CHECK(hipMemcpy(second, first, count * 4, hipMemcpyDeviceToDevice));
  CHECK(hipMemcpy(back.data(), second + count - back.size(), count, hipMemcpyDeviceToHost));
  REQUIRE(std::equal(back.rbegin(), back.rend(), items.rbegin()));
}

// Another run of this program adds one to a buffer of this one's.
static void share() {
  unsigned *items = device_zeros(64);
  finish();
  hipIpcMemHandle_t handle;
  CHECK(hipIpcGetMemHandle(&handle, items));
  FILE *child = popen((std::string(program) + " borrow").c_str(), "w");
  REQUIRE(fwrite(&handle, sizeof handle, 1, child) == 1 && pclose(child) == 0);
  REQUIRE(all_equal(items, 64, 1));
}

static void borrow() {
  hipIpcMemHandle_t handle;
  void *items;
  REQUIRE(fread(&handle, sizeof handle, 1, stdin) == 1);
  CHECK(hipIpcOpenMemHandle(&items, handle, hipIpcMemLazyEnablePeerAccess));
  add_one<<<1, 64>>>(static_cast<unsigned *>(items));
  finish();
  CHECK(hipIpcCloseMemHandle(items));
}

static void print() {
  greet<<<8, 256>>>();
  finish();
}

// Runs a kernel on each GPU, on the memory of the one before, and copies the result round the ring.
static void peers() {
  int count;
  CHECK(hipGetDeviceCount(&count));
  size_t size = 1 << 18;
  unsigned *previous = device_zeros(size);
  for (int gpu = 1; gpu <= count; gpu++) {
    int here = gpu % count, reachable;
    CHECK(hipSetDevice(here));
    CHECK(hipDeviceCanAccessPeer(&reachable, here, gpu - 1));
    REQUIRE(reachable);
    CHECK(hipDeviceEnablePeerAccess(gpu - 1, 0));
    add_one<<<1, 64>>>(previous);
    finish();
    unsigned *next = device_zeros(size);
    CHECK(hipMemcpyPeer(next, here, previous, gpu - 1, size * 4));
    finish();
    previous = next;
  }
  REQUIRE(all_equal(previous, 64, count));
}

// While a kernel runs, one child just ends and another starts this program anew.
static void children() {
  unsigned *flags = host_zeros(2);
  meet<<<1, 1>>>(flags, flags + 1);
  for (bool execs : {false, true}) {
    pid_t child = fork();
    if (child == 0) _exit(execs ? execl(program, program, "registered", nullptr) : 0);
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  }
  __atomic_store_n(flags + 1, 1, __ATOMIC_RELEASE);
  finish();
}

// Leaves a kernel running, and becomes a new program under the same pid.
static void exec() {
  unsigned *flags = host_zeros(2);
  meet<<<1, 1>>>(flags, flags + 1);
  while (!__atomic_load_n(flags, __ATOMIC_ACQUIRE)) usleep(100);
  CHECK(execl(program, program, "registered", nullptr));
}

static void stray_write() {
  add_one<<<1, 1>>>(reinterpret_cast<unsigned *>(0x123456000));
  finish();
}

int main(int argc, char **argv) {
#define PART(name) {#name, name}
  const std::map<std::string, void (*)()> parts = {
      PART(copies), PART(windows), PART(events), PART(concurrency), PART(registered), PART(managed), PART(capacity),
      PART(cooperative), PART(cu_mask), PART(scratch), PART(print), PART(peers), PART(children), PART(exec),
      PART(stray_write), PART(scratch_on_streams), PART(tight), PART(share), PART(borrow),
#if HIP_VERSION_MAJOR >= 6
      PART(pool), PART(virtual_memory),
#endif
  };
  program = argv[0];
  for (int i = 1; i < argc; i++) {
    REQUIRE(parts.count(argv[i]));
    parts.at(argv[i])();
    puts(argv[i]);
    fflush(stdout);
  }
}
