// Programs that never block in the runtime. A fault comes from the device, such as a lost signal of use_result.
#pragma once
#include "stage.h"
#include <condition_variable>
#include <hsa/hsa.h>
#include <semaphore.h>

FRAME void poll_stream(hipStream_t stream) {
  for (int nap = number_of("nap", 1000); hipStreamQuery(stream) == hipErrorNotReady;)
    if (nap) usleep(nap);
}

// Destroys streams, whose signals the runtime then uses for other things.
inline void reuse_signals() {
  hipStream_t streams[] = {new_stream(), new_stream(), new_stream(), new_stream()};
  for (hipStream_t stream : streams) {
    launch("warm_up", stream, counter);
    wait_for(stream);
  }
  for (hipStream_t stream : streams) CHECK(hipStreamDestroy(stream));
  hipStream_t stream = new_stream();
  launch("log_progress", stream, pinned_zeros());
  wait_for(stream);
  for (int i = 0; i < 300; i++) {
    void *word;
    CHECK(hipExtMallocWithFlags(&word, 8, hipMallocSignalMemory));
  }
}

// poll: runs one kernel after another, and asks whether each has ended.
//   call=stream|event   nap=MICROSECONDS between two questions   reused=1 after `reuse_signals`
inline void poll_scenario() {
  fork_ranks();
  hipStream_t stream = start_gpu();
  if (number_of("reused")) reuse_signals();
  hipEvent_t event = nullptr;
  if (word_of("call", "stream") == "event") CHECK(hipEventCreate(&event));
  ready();
  for (;; usleep(5000)) {
    launch("use_result", stream, counter);
    if (event) CHECK(hipEventRecord(event, stream));
    event ? poll_event(event) : poll_stream(stream);
  }
}

// busy_poll: asks whether a kernel has ended, and launches other kernels on its stream until it has.
inline void busy_poll_scenario() {
  hipStream_t stream = start_gpu();
  hipEvent_t event;
  CHECK(hipEventCreate(&event));
  for (int i = 0; i < 4; i++) launch("use_result", stream, counter);
  CHECK(hipEventRecord(event, stream));
  // These take the event's packet far back in the ring.
  for (int i = 0; i < 200; i++) launch("warm_up", stream, counter);
  ready();
  for (;; usleep(50000)) {
    if (hipEventQuery(event) == hipSuccess) CHECK(hipEventRecord(event, stream));
    launch("warm_up", stream, counter);
  }
}

FRAME void spin_on(hsa_signal_t signal) {
  hsa_signal_wait_scacquire(signal, HSA_SIGNAL_CONDITION_EQ, 0, UINT64_MAX, HSA_WAIT_STATE_ACTIVE);
}

// busy_spin: one thread runs kernels, and tells the other of each through a signal on which that spins.
//   fault=silent   it never tells
inline void busy_spin_scenario() {
  hipStream_t stream = start_gpu();
  hsa_signal_t signal;
  CHECK(hsa_init());
  CHECK(hsa_signal_create(1, 0, nullptr, &signal));
  std::thread([=] {
    for (;; usleep(20000)) {
      launch("warm_up", stream, counter);
      wait_for(stream);
      if (word_of("fault", "") != "silent") hsa_signal_store_screlease(signal, 0);
    }
  }).detach();
  ready();
  for (;; hsa_signal_store_screlease(signal, 1)) spin_on(signal);
}

// idle: a server without requests. Its threads wait for a condition, a semaphore and a clock.
inline void idle_scenario() {
  fork_ranks();
  start_gpu();
  reuse_signals();
  std::thread([] {
    std::mutex mutex;
    std::unique_lock<std::mutex> guard(mutex);
    std::condition_variable().wait(guard, [] { return false; });
  }).detach();
  std::thread([] {
    sem_t requests;
    sem_init(&requests, 1, 0);
    sem_wait(&requests);
  }).detach();
  ready();
  for (;;) usleep(10000);
}
