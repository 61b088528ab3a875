// One small call each into rocRAND and rocSPARSE.
// build: only 5.2.3
// build: link -lrocrand -lrocsparse
#include "workload.h"
#include <array>
#include <cstdint>
#include <hip/hip_runtime_api.h>
#include <rocrand/rocrand.h>
#include <rocsparse/rocsparse.h>

template <class T> static T *host_buffer(size_t count) {
  void *buffer;
  CHECK(hipHostMalloc(&buffer, count * sizeof(T), hipHostMallocCoherent));
  return static_cast<T *>(buffer);
}

// Philox 4x32 with ten rounds.
static std::array<uint32_t, 4> philox(uint32_t counter, uint64_t seed) {
  std::array<uint32_t, 4> x{counter};
  uint32_t key[] = {uint32_t(seed), uint32_t(seed >> 32)};
  for (int round = 0; round < 10; round++, key[0] += 0x9e3779b9, key[1] += 0xbb67ae85) {
    uint64_t p = 0xd2511f53ull * x[0], q = 0xcd9e8d57ull * x[2];
    x = {uint32_t(q >> 32) ^ x[1] ^ key[0], uint32_t(q), uint32_t(p >> 32) ^ x[3] ^ key[1], uint32_t(p)};
  }
  return x;
}

static bool random_numbers_are_right() {
  const unsigned count = 1024;
  const uint64_t seed = 0x123456789;
  unsigned *numbers = host_buffer<unsigned>(count);
  rocrand_generator generator;
  CHECK(rocrand_create_generator(&generator, ROCRAND_RNG_PSEUDO_PHILOX4_32_10));
  CHECK(rocrand_set_seed(generator, seed));
  CHECK(rocrand_generate(generator, numbers, count));
  CHECK(hipDeviceSynchronize());
  for (unsigned i = 0; i < count; i++)
    if (numbers[i] != philox(i / 4, seed)[i % 4]) return false;
  return true;
}

static bool sparse_sum_is_right() {
  const int count = 100;
  const float factor = 2.5;
  float *sparse = host_buffer<float>(count), *dense = host_buffer<float>(3 * count);
  int *indices = host_buffer<int>(count);
  for (int i = 0; i < 3 * count; i++) dense[i] = 1;
  for (int i = 0; i < count; i++) sparse[i] = i, indices[i] = 3 * i;
  rocsparse_handle handle;
  CHECK(rocsparse_create_handle(&handle));
  CHECK(rocsparse_saxpyi(handle, count, &factor, sparse, indices, dense, rocsparse_index_base_zero));
  CHECK(hipDeviceSynchronize());
  for (int i = 0; i < 3 * count; i++)
    if (dense[i] != (i % 3 ? 1 : 1 + factor * (i / 3))) return false;
  return true;
}

int main() { return verdict(random_numbers_are_right() && sparse_sum_is_right()); }
