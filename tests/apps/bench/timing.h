// Clocks and medians. A benchmark prints its figures as NAME=VALUE.
#pragma once
#include "workload.h"
#include <algorithm>
#include <cstdint>
#include <ctime>
#include <vector>

inline int64_t now_ns(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// The time of one of so many repeats.
template <class Work> double time_ns(clockid_t clock, int repeats, Work work) {
  const int64_t start = now_ns(clock);
  for (int repeat = 0; repeat < repeats; repeat++) work();
  return double(now_ns(clock) - start) / repeats;
}

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}
