// Multiplies matrices with each MFMA instruction that the simulator has, and compares them with the CPU's products.
#pragma once
#include "compare.h"

template <class T, int count> using Vector = T __attribute__((ext_vector_type(count)));

// Small whole numbers, whose sums are exact in every type. No two rows or columns are alike.
BOTH int element(int matrix, int row, int column) { return (row * 37 + column * 11 + row * column + matrix * 5) % 41 - 20; }

struct Bfloat {
  uint16_t bits;
  Bfloat() = default;
  __device__ Bfloat(float value) : bits(bit_cast<uint32_t>(value) >> 16) {}
};

// Computes A × B + C in the layouts of AMD's manual, and adds A × B to that with a constant and a second instruction.
template <class Form> __global__ void multiply(int *product) {
  constexpr int size = Form::size, per_lane = Form::depth * size / 64, results = size * size / 64;
  int line = threadIdx.x % size, group = threadIdx.x / size;
  typename Form::Element a[per_lane], b[per_lane];
  for (int i = 0; i < per_lane; i++) {
    a[i] = float(element(0, line, group * per_lane + i));
    b[i] = float(element(1, group * per_lane + i, line));
  }
  typename Form::Packed left, right;
  __builtin_memcpy(&left, a, sizeof a);
  __builtin_memcpy(&right, b, sizeof b);
  auto row = [&](int i) { return 8 * (i / 4) + 4 * group + i % 4; };
  typename Form::Sums sums, ones = 1;
  for (int i = 0; i < results; i++) sums[i] = element(2, row(i), line);
  sums = Form::run(left, right, sums) + Form::run(left, right, ones);
  for (int i = 0; i < results; i++) product[row(i) * size + line] = sums[i];
}

#define FORM(name, rows, columns_of_a, Factor, PackedFactors, Sum, builtin)                                              \
  struct name {                                                                                                        \
    static constexpr int size = rows, depth = columns_of_a;                                                            \
    using Element = Factor;                                                                                            \
    using Packed = PackedFactors;                                                                                      \
    using Sums = Vector<Sum, rows * rows / 64>;                                                                        \
    __device__ static Sums run(Packed a, Packed b, Sums c) { return __builtin_amdgcn_mfma_##builtin(a, b, c, 0, 0, 0); } \
  }

using Halves = Vector<_Float16, 4>;
using Shorts = Vector<short, 4>;
FORM(Floats32, 32, 2, float, float, float, f32_32x32x2f32);
FORM(Floats16, 16, 4, float, float, float, f32_16x16x4f32);
FORM(Halves32, 32, 8, _Float16, Halves, float, f32_32x32x8f16);
FORM(Halves16, 16, 16, _Float16, Halves, float, f32_16x16x16f16);
FORM(Bfloats32, 32, 8, Bfloat, Shorts, float, f32_32x32x8bf16_1k);
FORM(Bfloats16, 16, 16, Bfloat, Shorts, float, f32_16x16x16bf16_1k);
#ifdef __gfx942__
FORM(Bytes32, 32, 16, int8_t, int64_t, int, i32_32x32x16_i8);
FORM(Bytes16, 16, 32, int8_t, int64_t, int, i32_16x16x32_i8);
#else
FORM(Bytes32, 32, 8, int8_t, int, int, i32_32x32x8i8);
FORM(Bytes16, 16, 16, int8_t, int, int, i32_16x16x16i8);
#endif

template <class Form> void check_product(int depth = Form::depth) {
  int *product = shared_zeros<int>(Form::size * Form::size);
  multiply<Form><<<1, 64>>>(product);
  finish();
  for (int row = 0; row < Form::size; row++)
    for (int column = 0; column < Form::size; column++) {
      int sum = element(2, row, column) + 1;
      for (int k = 0; k < depth; k++) sum += 2 * element(0, row, k) * element(1, k, column);
      expect(product[row * Form::size + column] == sum, __PRETTY_FUNCTION__);
    }
}

inline void check_products() {
  check_product<Floats32>();
  check_product<Floats16>();
  check_product<Halves32>();
  check_product<Halves16>();
  check_product<Bfloats32>();
  check_product<Bfloats16>();
  hipDeviceProp_t device;
  CHECK(hipGetDeviceProperties(&device, 0));
  int widening = strstr(device.gcnArchName, "gfx942") ? 2 : 1;
  check_product<Bytes32>(8 * widening);
  check_product<Bytes16>(16 * widening);
}
