// Kernels that wait, or that call on the runtime. The argument picks one.
#include "compare.h"
#include "matrices.h"
#include <cassert>
#include <hip/hip_cooperative_groups.h>
#include <string>

// Each workgroup waits for the one after it. With `heartbeat` it keeps storing, so it does not look idle.
__global__ void relay(unsigned *counts, volatile unsigned *heartbeat) {
  if (threadIdx.x == 0) {
    unsigned later = 0;
    while (blockIdx.x + 1 < gridDim.x && !(later = atomicAdd(&counts[blockIdx.x + 1], 0)))
      if (heartbeat) *heartbeat = blockIdx.x;
    atomicExch(&counts[blockIdx.x], later + 1);
  }
  __syncthreads();
}

// Two GPUs take turns to raise a count in each other's memory.
__global__ void rally(unsigned *mine, unsigned *theirs, unsigned first, unsigned end) {
  for (unsigned turn = first; turn < end; turn += 2) {
    while (__hip_atomic_load(mine, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM) != turn) {}
    __hip_atomic_store(theirs, turn + 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
  }
}

__global__ void rotate(unsigned *items, int rounds) {
  auto grid = cooperative_groups::this_grid();
  unsigned me = grid.thread_rank(), value = me;
  for (int round = 0; round < rounds; round++) {
    items[me] = value;
    grid.sync();
    value = items[(me + 100) % grid.size()];
    grid.sync();
  }
  items[me] = value;
}

__global__ void nap(long long ticks, unsigned *woke) {
  for (long long start = clock64(); clock64() - start < ticks;) __builtin_amdgcn_s_sleep(1);
  // This is wall_clock64(), which HIP 5.2 lacks.
  for (long long end = __builtin_amdgcn_s_memrealtime() + ticks; __builtin_amdgcn_s_memrealtime() < uint64_t(end);) {}
  *woke = 1;
}

__global__ void greet() {
  if (threadIdx.x == 65) printf("thread %d says %s and %.2f\n", int(threadIdx.x), "hello", 2.5);
}

__global__ void insist(int value) { assert(value == 1); }

// The simulator lacks this form, which multiplies 16 matrices at once.
__global__ void multiply_matrices(float *values) {
  *values = __builtin_amdgcn_mfma_f32_4x4x1f32(values[0], values[1], Vector<float, 4>{}, 0, 0, 0)[0];
}

static void check_relay(unsigned groups, unsigned *heartbeat) {
  unsigned *counts = device_zeros(groups);
  relay<<<groups, 128>>>(counts, heartbeat);
  EXPECT(fetch(counts, 1)[0] == groups);
}

static void check_rally() {
  const unsigned turns = 20;
  unsigned *counts[2];
  for (int gpu : {0, 1}) {
    CHECK(hipSetDevice(gpu));
    CHECK(hipDeviceEnablePeerAccess(1 - gpu, 0));
    CHECK(hipExtMallocWithFlags(reinterpret_cast<void **>(&counts[gpu]), sizeof(unsigned), hipDeviceMallocFinegrained));
    CHECK(hipMemset(counts[gpu], 0, sizeof(unsigned)));
    finish();
  }
  for (int gpu : {0, 1}) {
    CHECK(hipSetDevice(gpu));
    rally<<<1, 1>>>(counts[gpu], counts[1 - gpu], gpu, turns);
  }
  finish();
  EXPECT(all_equal(counts[0], 1, turns) && all_equal(counts[1], 1, turns - 1));
}

static void check_grid_sync() {
  int rounds = 3, threads = 6 * 128;
  unsigned *items = device_zeros(threads);
  void *arguments[] = {&items, &rounds};
  CHECK(hipLaunchCooperativeKernel(reinterpret_cast<void *>(rotate), dim3(6), dim3(128), arguments, 0, nullptr));
  finish();
  std::vector<unsigned> result = fetch(items, threads);
  for (int i = 0; i < threads; i++) EXPECT(result[i] == unsigned(i + 100 * rounds) % threads);
}

int main(int argc, char **argv) {
  std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "wait") {
    check_relay(100, nullptr);
    check_relay(4, device_zeros(1));
    unsigned *woke = device_zeros(1);
    nap<<<1, 1>>>(100000, woke);
    EXPECT(all_equal(woke, 1, 1));
  } else if (mode == "peers") {
    check_rally();
  } else if (mode == "grid-sync") {
    check_grid_sync();
  } else if (mode == "printf") {
    greet<<<1, 128>>>();
  } else if (mode == "assert") {
    insist<<<1, 1>>>(2);
  } else if (mode == "mfma") {
    check_products();
  } else if (mode == "unsupported") {
    for (int round = 0; round < 2; round++) {
      multiply_matrices<<<1, 64>>>(shared_zeros<float>(2));
      check_relay(4, nullptr);
    }
  } else {
    fputs("usage: isa_runtime wait|peers|grid-sync|printf|assert|mfma|unsupported\n", stderr);
    return 2;
  }
  finish();
  return verdict(failures == 0);
}
