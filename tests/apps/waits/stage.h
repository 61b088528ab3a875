// What the scenarios of hip_waits share: their arguments, their processes and their GPU.
#pragma once
#include "hip_module.h"
#include <atomic>
#include <csignal>
#include <cstring>
#include <map>
#include <string>
#include <sys/mman.h>
#include <sys/wait.h>
#include <thread>

extern "C" const char code[], code_end[];

// Keeps a frame of the test's own in every stack.
#define FRAME extern "C" __attribute__((noinline, optimize("no-optimize-sibling-calls")))

inline std::map<std::string, std::string> arguments;
inline hipModule_t module;
inline unsigned *counter;
// Which of the waiting processes this is.
inline int rank;

inline std::string word_of(const char *name, const char *fallback) {
  return arguments.count(name) ? arguments[name] : fallback;
}

inline int number_of(const char *name, int fallback = 0) {
  return arguments.count(name) ? std::stoi(arguments[name]) : fallback;
}

[[noreturn]] inline void sleep_for_ever() {
  alarm(120);
  for (;;) pause();
}

// Names the process that a diagnosis should suspect, by the pid that /proc gives it.
inline void confess() {
  char pid[16] = {};
  CHECK(readlink("/proc/self", pid, sizeof pid - 1) < 0);
  printf("CULPRIT %s\n", pid);
  fflush(stdout);
}

template <class T> T *shared_with_children() {
  return new (mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) T{};
}

inline void await(const std::atomic<int> &count, int wanted = 1) {
  while (count < wanted) usleep(1000);
}

// Returns in each of the `ranks` processes. HIP must not have been started.
inline void fork_ranks() {
  for (int next = 1; next < number_of("ranks", 1) && rank == 0; next++)
    if (fork() == 0) rank = next;
}

inline hipStream_t new_stream() {
  hipStream_t stream;
  CHECK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  return stream;
}

__attribute__((noipa)) inline unsigned *pinned_zeros() {
  void *words = nullptr;
  CHECK(hipHostMalloc(&words, 4096, hipHostMallocCoherent));
  memset(words, 0, 4096);
  return (unsigned *)words;
}

inline void launch(const char *kernel, hipStream_t stream, void *word) {
  hipFunction_t function;
  CHECK(hipModuleGetFunction(&function, module, kernel));
  void *parameters[] = {&word};
  CHECK(hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, nullptr));
}

// Runs a kernel on each of `streams` streams of one of `gpus` GPUs, and returns the last stream.
inline hipStream_t start_gpu() {
  alarm(120);
  CHECK(hipSetDevice((rank + 1) % number_of("gpus", 1)));
  module = load_module(code, code_end);
  counter = pinned_zeros();
  hipStream_t stream = nullptr;
  for (int i = 0; i < number_of("streams", 1); i++) {
    stream = new_stream();
    launch("warm_up", stream, counter);
    CHECK(hipStreamSynchronize(stream));
  }
  return stream;
}

FRAME void poll_event(hipEvent_t event) {
  for (int nap = number_of("nap", 1000); hipEventQuery(event) == hipErrorNotReady;)
    if (nap) usleep(nap);
}

FRAME void wait_for(hipStream_t stream) { CHECK(hipStreamSynchronize(stream)); }
