// Runs the same function on the device and on the host, and compares every value that it records.
#pragma once
#include "hip_workload.h"
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#define BOTH __host__ __device__

// A fused multiply-add on only one side would change the last bit.
#pragma clang fp contract(off)

inline int failures;

inline void expect(bool correct, const char *what) {
  if (!correct && failures++ < 30) fprintf(stderr, "wrong: %s\n", what);
}
#define EXPECT(...) expect(__VA_ARGS__, #__VA_ARGS__)

// Zeroed memory that both sides can use. It lasts until the program ends.
template <class T> T *shared_zeros(size_t count) { return reinterpret_cast<T *>(host_zeros(count * sizeof(T) / 4 + 1)); }

inline void finish() {
  CHECK(hipGetLastError());
  CHECK(hipDeviceSynchronize());
}

template <class To, class From> BOTH To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

struct Tolerance {
  double relative, absolute;
};

// Keeps the device's values, and then checks the host's against them.
struct Record {
  static constexpr int capacity = 96;
  uint64_t *next;
  int thread;

  __device__ void integer(uint64_t value, const char *) { *next++ = value; }
  __device__ void real(double value, Tolerance, const char *) { *next++ = bit_cast<uint64_t>(value); }

  __host__ void integer(uint64_t value, const char *what) { judge(*next == value, value, what); }
  __host__ void real(double value, Tolerance tolerance, const char *what) {
    double device = bit_cast<double>(*next);
    bool same = *next == bit_cast<uint64_t>(value) || (std::isnan(value) && std::isnan(device));
    double allowed = tolerance.relative * std::abs(value) + tolerance.absolute;
    bool near = allowed > 0 && std::isfinite(value) && std::abs(device - value) <= allowed;
    judge(same || near, bit_cast<uint64_t>(value), what);
  }

  __host__ void judge(bool correct, uint64_t value, const char *what) {
    char text[400];
    if (!correct) snprintf(text, sizeof text, "%s in thread %d: device %#lx, host %#lx", what, thread, *next, value);
    expect(correct, text);
    next++;
  }
};
#define INTEGER(...) record.integer(__VA_ARGS__, #__VA_ARGS__)
#define EXACT(...) record.real(__VA_ARGS__, Tolerance{}, #__VA_ARGS__)
#define NEAR(...) record.real(__VA_ARGS__, tolerance, #__VA_ARGS__)

// If `uniform`, all of a workgroup has the same inputs, and so the compiler uses the scalar unit.
template <class Case, bool uniform, class T> __global__ void evaluate(const T *__restrict__ inputs, uint64_t *results) {
  int thread = uniform ? blockIdx.x : blockIdx.x * blockDim.x + threadIdx.x;
  Record record{results + thread * Record::capacity, thread};
  Case::run(record, inputs[3 * thread], inputs[3 * thread + 1], inputs[3 * thread + 2]);
}

#ifdef __OPTIMIZE__
constexpr int pair_step = 1;
#else
constexpr int pair_step = 7; // Unoptimized code is too slow for every pair.
#endif

// Gives `Case::run` pairs of `values`, and a third.
template <class Case, bool uniform = false, class T> void compare(const std::vector<T> &values) {
  int count = values.size(), threads = (count * count / pair_step + 63) / 64 * 64;
  T *inputs = shared_zeros<T>(3 * threads);
  for (int i = 0; i < threads; i++) {
    int pair = i * pair_step;
    inputs[3 * i] = values[pair % count];
    inputs[3 * i + 1] = values[pair / count % count];
    inputs[3 * i + 2] = values[(7 * i + i / count) % count];
  }
  uint64_t *results = shared_zeros<uint64_t>(threads * Record::capacity);
  evaluate<Case, uniform><<<uniform ? threads : threads / 64, uniform ? 1 : 64>>>(inputs, results);
  finish();
  for (int i = 0; i < threads; i++) {
    Record record{results + i * Record::capacity, i};
    Case::run(record, inputs[3 * i], inputs[3 * i + 1], inputs[3 * i + 2]);
  }
}
