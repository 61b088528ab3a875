// Dies, or nearly dies, in the way that its first argument names. The second is the GPU to use.
#include "hip_workload.h"
#include <string>

extern "C" __global__ void gate(volatile unsigned *go) {
  while (!*go) {}
}
extern "C" __global__ void before(unsigned *data) { *data += 1; }
extern "C" __global__ void behind(unsigned *data) { *data += 2; }
extern "C" __global__ void bystander(unsigned *data) { *data += 3; }
extern "C" __global__ void store(unsigned *data) { *data = 1; }
extern "C" __global__ void check(unsigned *data) {
  if (!data) __builtin_trap();
}

constexpr size_t MIB = 1 << 20;

// The third launch of `kernel` gets `bad`. All is queued before anything runs, so that only the device knows how far it got.
static int crash_in(void (*kernel)(unsigned *), unsigned *good, unsigned *bad, bool has_rival) {
  unsigned *go = host_zeros(2);
  hipStream_t stream = new_stream(), waiting = new_stream(), rival = new_stream();
  hipEvent_t done;
  CHECK(hipEventCreate(&done));
  if (has_rival) gate<<<1, 1, 0, rival>>>(go + 1);
  gate<<<1, 1, 0, stream>>>(go);
  for (int i = 0; i < 20; i++) before<<<1, 1, 0, stream>>>(good);
  for (unsigned *data : {good, good, bad, good}) kernel<<<1, 1, 0, stream>>>(data);
  for (int i = 0; i < 20; i++) behind<<<1, 1, 0, stream>>>(good);
  CHECK(hipEventRecord(done, stream));
  CHECK(hipStreamWaitEvent(waiting, done, 0));
  bystander<<<1, 1, 0, waiting>>>(good);
  *go = 1;
  CHECK(hipStreamSynchronize(stream));
  return verdict(false);
}

// Returns how many blocks it got.
static int fill_memory() {
  int blocks = 0;
  for (void *block; hipMalloc(&block, 8 * MIB) == hipSuccess;) blocks++;
  printf("%d blocks\n", blocks);
  fflush(stdout);
  return blocks;
}

static void wait_for_request() {
  ready();
  while (access("go", F_OK)) usleep(1000);
}

// Asks for 1 TiB, in the program's first call to HIP.
static hipError_t allocate_first(const std::string &function) {
  void *block;
  size_t pitch;
  hipPitchedPtr volume;
  if (function == "managed") return hipMallocManaged(&block, MIB * MIB);
  if (function == "async") return hipMallocAsync(&block, MIB * MIB, nullptr);
  if (function == "flags") return hipExtMallocWithFlags(&block, MIB * MIB, 0);
  if (function == "pitched") return hipMallocPitch(&block, &pitch, MIB, MIB);
  if (function == "volume") return hipMalloc3D(&volume, make_hipExtent(MIB, 1024, 1024));
  return hipMalloc(&block, MIB * MIB);
}

int main(int argc, char **argv) {
  std::string mode = argv[1];
  if (mode == "first") return allocate_first(argv[2]);
  if (mode == "first_survived") return verdict(allocate_first("plain") == hipErrorOutOfMemory && hipGetLastError() == hipErrorOutOfMemory);
  CHECK(hipSetDevice(int_arg(argc, argv, 2, 0)));
  unsigned *good = device_zeros(1), *large;
  CHECK(hipMalloc(&large, 16 * MIB));
  if (mode == "freed_on_request") {
    wait_for_request();
    mode = "freed";
  }
  if (mode == "trap_on_request") {
    check<<<1, 1>>>(good);
    CHECK(hipDeviceSynchronize());
    wait_for_request();
    for (unsigned *data : {good, static_cast<unsigned *>(nullptr)}) check<<<1, 1>>>(data);
    CHECK(hipDeviceSynchronize());
  }
  if (mode == "freed" || mode == "rival") {
    // Whatever is allocated later must not take the place of the block.
    for (int i = 0; i < 3; i++) before<<<1, 1, 0, new_stream()>>>(good);
    CHECK(hipDeviceSynchronize());
    CHECK(hipFree(large));
    printf("%p\n", large + MIB);
    fflush(stdout);
    return crash_in(store, good, large + MIB, mode == "rival");
  }
  if (mode == "unpinned") {
    void *host = aligned_alloc(4096, 3 * MIB);
    unsigned *seen;
    for (int i = 0; i < 3; i++) before<<<1, 1, 0, new_stream()>>>(good);
    CHECK(hipHostRegister(host, 3 * MIB, 0));
    CHECK(hipHostGetDevicePointer(reinterpret_cast<void **>(&seen), host, 0));
    CHECK(hipHostUnregister(host));
    store<<<1, 1>>>(seen + 4096);
    CHECK(hipDeviceSynchronize());
  }
  if (mode == "far") return crash_in(store, good, large - (size_t(1) << 38), false);
  if (mode == "null") return crash_in(store, good, nullptr, false);
  if (mode == "trap") return crash_in(check, good, nullptr, true);
  if (mode == "full") return fill_memory() ? 1 : 2;
  if (mode == "full_abort") fill_memory(), abort();
  if (mode == "full_survived") return verdict(fill_memory() > 0);
  if (mode == "full_left") fill_memory(), _exit(0);
  if (size_t pitch; mode == "pitched") CHECK(hipMallocPitch(reinterpret_cast<void **>(&large), &pitch, MIB, MIB));
  if (mode == "oversized") CHECK(hipMalloc(&large, size_t(1) << 40));
  if (mode == "managed") CHECK(hipMallocManaged(&large, size_t(1) << 40));
  if (mode == "healthy") {
    store<<<1, 1>>>(good);
    return verdict(all_equal(good, 1, 1));
  }
  return 3;
}
