// Counts the heap allocations that are made inside the two calls of a launch: the reservation and the doorbell.
// It embeds doorbell_kernels.co.
// build: only 7.2
// build: link -rdynamic
#include "queues.h"

static thread_local int allocations;

extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }
void *realloc(void *old, size_t bytes) { return allocations++, __libc_realloc(old, bytes); }
int posix_memalign(void **block, size_t alignment, size_t bytes) {
  allocations++;
  return (*block = __libc_memalign(alignment, bytes)) ? 0 : ENOMEM;
}
}

template <class Work> static void count(const char *name, Work work) {
  const int before = allocations;
  work();
  printf("%s=%d\n", name, allocations - before);
}

// There are more launches than the queue has slots, or the agent signals.
int main() {
  constexpr int launches = 1000;
  Device device;
  Queue queue(device);
  const Packet plain = device.dispatch("count");
  std::vector<Packet> signalled;
  for (int launch = 0; launch < launches; launch++) signalled.push_back(device.dispatch("count", new_signal(1)));

  count("first", [&] { queue.submit(plain); });
  count("plain", [&] { for (int launch = 0; launch < launches; launch++) queue.submit(plain); });
  count("signalled", [&] { for (const Packet &packet : signalled) queue.submit(packet); });
  wait_for_zero(signalled.back().completion_signal);
  // The agent copies the stack of a program that rings for a slot that it has not reserved.
  count("faulty", [&] { queue.ring(2 * launches + 10); });
  return verdict(device.count() == 2 * launches + 1);
}
