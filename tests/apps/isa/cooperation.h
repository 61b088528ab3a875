// What threads do together: exchanges between lanes, LDS, barriers and atomics.
#pragma once
#include "compare.h"

BOTH inline int value_of(int lane) { return lane * lane + 1000; }

// Each exchange, beside what it must give. The host has no lanes to compare with.
__global__ void exchange(unsigned *wrong) {
  int lane = threadIdx.x % 64, row = lane & ~15, value = value_of(lane);
#define SAME(actual, expected) if ((actual) != (expected)) *wrong = __LINE__
#define DPP(control, rows, zero) __builtin_amdgcn_update_dpp(-1, value, control, rows, 0xf, zero)
  SAME(int(__lane_id()), lane);
  SAME(__shfl(value, 5), value_of(5));
  SAME(__shfl_xor(value, 33), value_of(lane ^ 33));
  SAME(__shfl_up(value, 3), value_of(lane < 3 ? lane : lane - 3));
  SAME(__ballot(lane % 4 == 1), 0x2222222222222222ull);
  SAME(__any(lane == 63) + 2 * __all(lane < 63), 1);
  SAME(__builtin_amdgcn_readlane(value, 41), value_of(41));
  if (lane > 9) SAME(__builtin_amdgcn_readfirstlane(value), value_of(10));
  SAME(__builtin_amdgcn_ds_permute(4 * (lane + 1), value), value_of((lane + 63) % 64));
  SAME(__builtin_amdgcn_ds_swizzle(value, 0x101f), value_of(lane ^ 4));
  SAME(__builtin_amdgcn_ds_swizzle(value, 0x801b), value_of(lane ^ 3));
  SAME(DPP(0x0b1, 0xf, false), value_of(lane ^ 1));
  SAME(DPP(0x102, 0xf, true), lane % 16 < 14 ? value_of(lane + 2) : 0);
  SAME(DPP(0x113, 0xf, false), lane % 16 >= 3 ? value_of(lane - 3) : -1);
  SAME(DPP(0x121, 0xf, false), value_of(row + (lane + 15) % 16));
  SAME(DPP(0x138, 0xf, false), lane ? value_of(lane - 1) : -1);
  SAME(DPP(0x140, 0xf, false), value_of(row + 15 - lane % 16));
  SAME(DPP(0x142, 0xa, false), lane & 16 ? value_of(row - 1) : -1);
  SAME(DPP(0x143, 0xc, false), lane >= 32 ? value_of(31) : -1);
  int moved;
  asm volatile("v_accvgpr_write_b32 a3, %1\n s_nop 4\n v_accvgpr_mov_b32 a0, a3\n s_nop 4\n v_accvgpr_read_b32 %0, a0"
               : "=v"(moved) : "v"(value) : "a0", "a3");
  SAME(moved, value);
#ifdef __OPTIMIZE__ // Otherwise clang 15 crashes.
  SAME(__syncthreads_count(lane < 5), 10);
#endif
#undef DPP
#undef SAME
}

template <class T> __device__ __attribute__((noinline)) T read_through_flat_pointer(const T *item) { return *item; }

// Reverses each workgroup's items, and adds to each the one after it.
template <class T> __global__ void reverse(T *items) {
  extern __shared__ __attribute__((aligned(16))) char dynamic[];
  T *tile = reinterpret_cast<T *>(dynamic), *mine = items + blockIdx.x * blockDim.x + threadIdx.x;
  tile[blockDim.x - 1 - threadIdx.x] = *mine;
  __syncthreads();
  *mine = tile[threadIdx.x] + read_through_flat_pointer(tile + (threadIdx.x + 1) % blockDim.x);
}

template <class T> void check_reverse() {
  const int size = 200, groups = 3;
  T *items = shared_zeros<T>(size * groups);
  for (int i = 0; i < size * groups; i++) items[i] = T(i % 97 - 40);
  std::vector<T> before(items, items + size * groups);
  reverse<<<groups, size, size * sizeof(T)>>>(items);
  finish();
  for (int i = 0; i < size * groups; i++) {
    int last = i / size * size + size - 1;
    EXPECT(items[i] == T(before[last - i % size] + before[last - (i + 1) % size]));
  }
}

__global__ void multiply(const float *a, const float *b, float *product, int size) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, column = blockIdx.x * 16 + x, row = blockIdx.y * 16 + y;
  float sum = 0;
  for (int tile = 0; tile < size; tile += 16) {
    left[y][x] = a[row * size + tile + x], right[y][x] = b[(tile + y) * size + column];
    __syncthreads();
    for (int k = 0; k < 16; k++) sum = fmaf(left[y][k], right[k][x], sum);
    __syncthreads();
  }
  product[row * size + column] = sum;
}

inline void check_multiply() {
  const int size = 32, count = size * size;
  float *a = shared_zeros<float>(3 * count), *b = a + count, *product = b + count;
  for (int i = 0; i < 2 * count; i++) a[i] = i % 13 - 5;
  multiply<<<dim3(2, 2), dim3(16, 16)>>>(a, b, product, size);
  finish();
  for (int i = 0; i < count; i++) {
    float sum = 0;
    for (int k = 0; k < size; k++) sum += a[i / size * size + k] * b[k * size + i % size];
    EXPECT(product[i] == sum);
  }
}

struct Totals {
  unsigned long long wide_sum, wide_max, wide_swapped;
  double double_sum, hardware_double_sum;
  float float_sum, hardware_float_sum;
  int low, high, difference;
  unsigned tickets, ticket_sum, cleared, set, toggled, wrapped, counted_by_cas;
};
constexpr int atomic_threads = 3 * 5 * 7;

__device__ inline void add_to(Totals &totals, int i) {
  atomicAdd(&totals.wide_sum, 0x1f0000000ull), atomicMax(&totals.wide_max, (1ull << 40) - i);
  atomicExch(&totals.wide_swapped, 5ull << 32);
  atomicAdd(&totals.double_sum, 0.5), unsafeAtomicAdd(&totals.hardware_double_sum, 0.25);
  atomicAdd(&totals.float_sum, 1.5f), unsafeAtomicAdd(&totals.hardware_float_sum, 2.0f);
  atomicMin(&totals.low, i - 50), atomicMax(&totals.high, i - 50), atomicSub(&totals.difference, i);
  atomicAdd(&totals.ticket_sum, atomicAdd(&totals.tickets, 1));
  atomicAnd(&totals.cleared, ~(1u << i % 8)), atomicOr(&totals.set, 1u << i % 20), atomicXor(&totals.toggled, 6u);
  atomicInc(&totals.wrapped, 9);
  for (unsigned seen = 0, expected = 1; seen != expected;)
    expected = seen, seen = atomicCAS(&totals.counted_by_cas, expected, expected + 2);
}

__global__ void use_atomics(Totals *in_memory, Totals *from_lds) {
  __shared__ Totals totals;
  int i = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  if (i == 0) totals = *from_lds;
  __syncthreads();
  add_to(*in_memory, i), add_to(totals, i);
  __syncthreads();
  if (i == 0) *from_lds = totals;
}

inline void check_atomics() {
  const int n = atomic_threads;
  Totals both[2] = {}, *device = reinterpret_cast<Totals *>(device_zeros(sizeof both / 4));
  both[0].cleared = both[1].cleared = 0xfff;
  CHECK(hipMemcpy(device, both, sizeof both, hipMemcpyHostToDevice));
  use_atomics<<<1, dim3(3, 5, 7)>>>(device, device + 1);
  CHECK(hipMemcpy(both, device, sizeof both, hipMemcpyDeviceToHost));
  for (const Totals &t : both) {
    EXPECT(t.wide_sum == n * 0x1f0000000ull && t.wide_max == 1ull << 40 && t.wide_swapped == 5ull << 32);
    EXPECT(t.double_sum == n * 0.5 && t.hardware_double_sum == n * 0.25);
    EXPECT(t.float_sum == n * 1.5f && t.hardware_float_sum == n * 2.0f);
    EXPECT(t.low == -50 && t.high == n - 51 && t.difference == -n * (n - 1) / 2);
    EXPECT(t.tickets == n && t.ticket_sum == n * (n - 1) / 2 && t.counted_by_cas == 2 * n);
    EXPECT(t.cleared == 0xf00 && t.set == 0xfffff && t.toggled == 6 && t.wrapped == n % 10);
  }
}

// These run as kernels that come with the runtime.
inline void check_copies() {
  const size_t size = 5000;
  char *source = reinterpret_cast<char *>(device_zeros(size / 2)), *target = source + size;
  std::vector<char> expected(size), actual(size);
  CHECK(hipMemset(source + 3, 7, 4001));
  CHECK(hipMemsetD32(hipDeviceptr_t(source + 1024), 0x09090909, 100));
  CHECK(hipMemcpy(target, source + 1, size - 1, hipMemcpyDeviceToDevice));
  CHECK(hipMemcpy2D(target + 4500, 50, source + 1024, 20, 10, 3, hipMemcpyDeviceToDevice));
  CHECK(hipMemcpy(actual.data(), target, size, hipMemcpyDeviceToHost));
  memset(&expected[2], 7, 4001), memset(&expected[1023], 9, 400);
  for (int row = 0; row < 3; row++) memset(&expected[4500 + 50 * row], 9, 10);
  EXPECT(actual == expected);
}

inline void check_cooperation() {
  unsigned *wrong_line = host_zeros(1);
  exchange<<<1, 128>>>(wrong_line);
  finish();
  char text[40];
  snprintf(text, sizeof text, "the exchange in line %u", *wrong_line);
  expect(*wrong_line == 0, text);
  check_reverse<int8_t>(), check_reverse<uint16_t>(), check_reverse<double>(), check_reverse<int4>();
  check_multiply();
  check_atomics();
  check_copies();
}
