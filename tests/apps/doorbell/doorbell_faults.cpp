// Programs that go wrong, by themselves or under the faulty interposer. The first argument picks one.
// Uses doorbell_kernels.co.
#include "queues.h"
#include <future>
#include <thread>

// A frame that the stack of a finding must show.
extern "C" __attribute__((noinline)) void ring_from_here(Queue &queue, uint64_t index, bool directly = false) {
  directly ? queue.ring_directly(index) : queue.ring(index);
  asm volatile("");
}

static void announce_ringer(const Queue &queue) {
  printf("ringer %d %d %lu\n", getpid(), gettid(), queue.hsa->id);
  fflush(stdout);
}

// Legal: another thread publishes a packet and rings, while earlier slots are still unwritten.
static void overtake(Queue &queue, const Packet &packet) {
  std::thread([&] {
    announce_ringer(queue);
    uint64_t index = queue.reserve();
    queue.write(index, packet);
    ring_from_here(queue, index);
  }).join();
}

// Gives a device that was rung too early the time to act on it.
template <class Condition> static void dawdle(int milliseconds, Condition until) {
  for (int waited = 0; waited < milliseconds && !until(); waited++) usleep(1000);
}

// Legal. The faulty interposer lets the device overtake it, and at the ring's end spins under its lock.
static bool lapped(int patience) {
  Device device;
  Queue queue(device);
  Packet packet = device.dispatch("count");
  uint64_t first = queue.reserve();
  overtake(queue, packet);
  queue.write(first, packet);
  dawdle(patience, [&] { return queue.real().read_dispatch_id == 2; });
  queue.ring(first);
  for (int i = 2; i < 64; i++) queue.submit(packet);
  while (queue.real().read_dispatch_id < 64) usleep(200);
  printf("read index %lu, write index %lu\n", queue.real().read_dispatch_id, queue.real().write_dispatch_id);

  uint64_t wrapped = queue.reserve();
  queue.write(wrapped, packet);
  std::vector<std::thread> producers;
  for (int i = 0; i < 4; i++) producers.emplace_back([&] { queue.ring(wrapped), queue.run(packet); });
  ready();
  for (std::thread &producer : producers) producer.join();
  return device.count() == 69;
}

// Legal. The faulty interposer lends its signal to a packet that the device has already fetched, waits for that
// signal for ever, and so never lowers ours.
static bool fetched_early(int patience) {
  Device device;
  Queue queue(device);
  hsa_signal_t done = new_signal(1);
  uint64_t first = queue.reserve(2);
  overtake(queue, device.dispatch("count", done));
  queue.write(first, device.dispatch("gate"));
  dawdle(patience, [&] { return device.count() == 1; });
  queue.ring(first);
  queue.write(first + 1, device.dispatch("count"));
  queue.ring(first + 1);
  device.open_gates();
  device.await_count(3);
  while (hsa_signal_load_scacquire(done) > 1) usleep(200);
  printf("all ran, and the signal is %ld\n", hsa_signal_load_scacquire(done));
  ready();
  wait_for_zero(done);
  return true;
}

// After three good launches, a thread rings four slots too far, twenty times. The work still completes.
static bool over_advance() {
  Device device;
  Queue queue(device);
  Packet packet = device.dispatch("count");
  for (int i = 0; i < 3; i++) queue.run(packet);
  std::thread([&] {
    announce_ringer(queue);
    for (int i = 0; i < 20; i++) {
      uint64_t index = queue.reserve();
      queue.write(index, packet);
      ring_from_here(queue, index + 4);
      device.await_count(index + 1);
      usleep(10000);
    }
  }).join();
  for (int i = 0; i < 5; i++) queue.run(packet);
  return device.count() == 28;
}

// Each queue has a thread that writes its doorbell word for ever. The first is older than the queues, and the rest
// are younger. The `faulty` one, if there is such a number, rings four slots too far from slot `onset` on.
static void direct(int count, int faulty, uint64_t onset) {
  std::promise<void> start;
  std::vector<Queue> queues;
  Packet packet;
  auto produce = [&, started = start.get_future().share()](int which) {
    started.wait();
    Queue &queue = queues[which];
    for (announce_ringer(queue);; usleep(10000)) {
      uint64_t index = queue.reserve();
      queue.write(index, packet);
      ring_from_here(queue, index + 4 * (which == faulty && index >= onset), true);
    }
  };
  std::thread(produce, 0).detach();
  Device device;
  packet = device.dispatch("count");
  for (int i = 0; i < count; i++) queues.emplace_back(device);
  start.set_value();
  usleep(300000);
  for (int i = 1; i < count; i++) std::thread(produce, i).detach();
  ready();
  pause();
}

// Waits for a kernel that ends when the file `open` appears, and then for one that ends when `open-again` does.
static bool gated() {
  Device device;
  Queue queue(device);
  for (const char *file : {"open", "open-again"}) {
    device.expect_to_meet(0);
    std::thread opener([&] {
      while (access(file, F_OK)) usleep(5000);
      device.open_gates();
    });
    for (int i = 0; i < 5; i++) queue.submit(device.dispatch("count"));
    queue.submit(device.dispatch("gate"));
    ready();
    queue.run(device.dispatch("count"));
    opener.join();
  }
  return device.count() == 14;
}

// Healthy, unless the device is not: ten kernels, and a wait for the last.
static bool steps() {
  Device device;
  Queue queue(device);
  for (int i = 0; i < 9; i++) queue.submit(device.dispatch("count"));
  ready();
  queue.run(device.dispatch("count"));
  return device.count() == 10;
}

int main(int argc, char **argv) {
  std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "lapped") return verdict(lapped(int_arg(argc, argv, 2, 50)));
  if (mode == "fetched-early") return verdict(fetched_early(int_arg(argc, argv, 2, 50)));
  if (mode == "over-advance") return verdict(over_advance());
  if (mode == "gated") return verdict(gated());
  if (mode == "steps") return verdict(steps());
  if (mode == "direct") direct(int_arg(argc, argv, 2, 2), int_arg(argc, argv, 3, -1), int_arg(argc, argv, 4, 0));
  fputs("usage: doorbell_faults lapped [MS]|fetched-early [MS]|over-advance|gated|steps\n"
        "       doorbell_faults direct [QUEUES] [FAULTY] [ONSET]\n",
        stderr);
  return 2;
}
