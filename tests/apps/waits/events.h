// event: each rank waits for an interprocess event, which another process records behind a kernel.
//   wait=host|stream|poll    hipEventSynchronize, hipStreamWaitEvent or hipEventQuery
//   creator=producer|consumer   who makes the event, and hands it to the other
//   fault=none     the producer records it again and again, behind kernels that end
//         kernel   the kernel never ends
//         dies, stops   the kernel never ends, and then that happens to the producer
#pragma once
#include "stage.h"

struct Exchange {
  hipIpcEventHandle_t handle;
  std::atomic<int> has_handle, is_recorded;
};

inline hipEvent_t share_event(Exchange &exchange, bool is_creator) {
  hipEvent_t event;
  if (is_creator) {
    CHECK(hipEventCreateWithFlags(&event, hipEventDisableTiming | hipEventInterprocess));
    CHECK(hipIpcGetEventHandle(&exchange.handle, event));
    exchange.has_handle = 1;
  } else {
    await(exchange.has_handle);
    CHECK(hipIpcOpenEventHandle(&event, exchange.handle));
  }
  // HIP leaves the file behind. Its name is not needed once all have opened it.
  static std::atomic<int> &opened = exchange.has_handle;
  if (++opened == number_of("ranks", 1) + 2) shm_unlink(exchange.handle.reserved);
  await(opened, number_of("ranks", 1) + 2);
  return event;
}

[[noreturn]] inline void produce(Exchange &exchange, bool is_creator) {
  hipStream_t stream = start_gpu();
  hipEvent_t event = share_event(exchange, is_creator);
  std::string fault = word_of("fault", "none");
  volatile unsigned *gate = pinned_zeros();
  if (fault != "none") confess();
  for (;;) {
    *gate = 0;
    launch("fill_cache", stream, (void *)gate);
    CHECK(hipEventRecord(event, stream));
    exchange.is_recorded = 1;
    if (fault == "dies") raise(SIGKILL);
    if (fault == "stops") raise(SIGSTOP);
    if (fault != "none") sleep_for_ever();
    usleep(50000);
    *gate = 1;
    wait_for(stream);
    usleep(10000);
  }
}

inline void event_scenario() {
  Exchange &exchange = *shared_with_children<Exchange>();
  bool producer_creates = word_of("creator", "producer") == "producer";
  pid_t producer = fork();
  if (producer == 0) produce(exchange, producer_creates);
  fork_ranks();
  hipStream_t stream = start_gpu();
  hipEvent_t event = share_event(exchange, !producer_creates && rank == 0);
  await(exchange.is_recorded);
  if (word_of("fault", "") == "dies") waitpid(producer, nullptr, 0);
  ready();
  std::string how = word_of("wait", "host");
  // HIP 7.2 waits on the wrong word of an event from its 33rd record on, so a stream waits only once.
  if (how == "stream") CHECK(hipStreamWaitEvent(stream, event, 0));
  for (;;) {
    if (how == "host") CHECK(hipEventSynchronize(event));
    if (how == "poll") poll_event(event);
    launch("use_result", stream, counter);
    wait_for(stream);
    usleep(5000);
  }
}
