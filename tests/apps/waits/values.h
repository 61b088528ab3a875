// value: a stream waits for a word to equal 1.
//   memory=pinned|signal|device|registered   bits=64|32
//   fault=none      the stream waits for a count that the host keeps raising
//         missed    another stream has written 1, and then 2
//         unwritten nothing writes it
//         kernel    the write is queued behind a kernel that never ends
//         writer    a kernel that is given the word never ends
//         order     the write is queued behind the wait
#pragma once
#include "stage.h"

inline void *new_word(const std::string &memory) {
  void *word = pinned_zeros();
  uint64_t zero = 0;
  if (memory == "signal") CHECK(hipExtMallocWithFlags(&word, 8, hipMallocSignalMemory));
  if (memory == "device") CHECK(hipMalloc(&word, 4096));
  if (memory == "registered") {
    word = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(hipHostRegister(word, 4096, hipHostRegisterDefault));
  }
  if (memory == "device") CHECK(hipMemcpy(word, &zero, sizeof zero, hipMemcpyHostToDevice));
  else memcpy(word, &zero, sizeof zero);
  return word;
}

inline void value_scenario() {
  fork_ranks();
  hipStream_t waiter = start_gpu(), writer = new_stream();
  std::string fault = word_of("fault", "none");
  bool is_wide = number_of("bits", 64) == 64;
  void *word = new_word(word_of("memory", "pinned"));
  auto write = [&](hipStream_t stream, unsigned value) {
    CHECK(is_wide ? hipStreamWriteValue64(stream, word, value, 0) : hipStreamWriteValue32(stream, word, value, 0));
  };
  auto wait = [&](unsigned value, unsigned how) {
    CHECK(is_wide ? hipStreamWaitValue64(waiter, word, value, how, ~0ull) : hipStreamWaitValue32(waiter, word, value, how, ~0u));
  };
  printf("WORD %p\n", word);
  if (fault == "none") {
    wait(1000000, hipStreamWaitValueGte);
    std::thread([word] {
      for (;; usleep(10000)) ++*(volatile unsigned *)word;
    }).detach();
  } else {
    confess();
    if (fault == "missed") {
      write(writer, 1);
      write(writer, 2);
      wait_for(writer);
    }
    if (fault == "kernel") {
      launch("fill_cache", writer, pinned_zeros());
      write(writer, 1);
    }
    if (fault == "writer") launch("publish", writer, word);
    wait(1, hipStreamWaitValueEq);
    if (fault == "order") write(waiter, 1);
  }
  launch("use_result", waiter, counter);
  ready();
  wait_for(waiter);
}
