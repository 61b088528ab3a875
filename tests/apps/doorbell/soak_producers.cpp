// soak_producers producers THREADS LAUNCHES SYNC_EVERY SEED: threads share one queue on each GPU, of
// ROC_AQL_QUEUE_SIZE slots, and dawdle at every step. So they ring out of order, and past one another's unwritten
// slots, as HSA allows. Thread N launches workgroups of N, and prints "thread N is TID".
// Uses doorbell_kernels.co.
#include "queues.h"
#include <algorithm>
#include <thread>

int main(int argc, char **argv) {
  const unsigned threads = int_arg(argc, argv, 2, 32), launches = int_arg(argc, argv, 3, 40),
                 sync_every = int_arg(argc, argv, 4, 4), first_seed = int_arg(argc, argv, 5, 0);
  const char *slots = getenv("ROC_AQL_QUEUE_SIZE");
  std::vector<Device> devices;
  std::vector<Queue> queues;
  for (hsa_agent_t gpu : all_gpus()) queues.emplace_back(devices.emplace_back(gpu), slots ? atoi(slots) : 64);

  auto produce = [&](unsigned thread) {
    Queue &queue = queues[thread % queues.size()];
    Packet packet = devices[thread % queues.size()].dispatch("count");
    packet.workgroup_size_x = 1 + thread;
    printf("thread %u is %d\n", 1 + thread, gettid());
    hsa_signal_t done = new_signal(1);
    unsigned seed = first_seed + thread;
    auto dawdle = [&] { rand_r(&seed) % 4 == 0 && usleep(rand_r(&seed) % 300); };
    for (unsigned launched = 0; launched < launches;) {
      unsigned until_sync = std::min(sync_every - launched % sync_every, launches - launched);
      unsigned batch = std::min(1u + rand_r(&seed) % 5, until_sync);
      uint64_t first = queue.reserve(batch), last = first + batch - 1;
      for (uint64_t index = first; index <= last; index++) {
        dawdle();
        packet.completion_signal = index == last && batch == until_sync ? done : hsa_signal_t{};
        queue.write(index, packet);
      }
      dawdle();
      queue.ring(last);
      launched += batch;
      if (batch == until_sync) wait_for_zero(done), hsa_signal_store_relaxed(done, 1);
    }
  };
  std::vector<std::thread> pool;
  for (unsigned thread = 0; thread < threads; thread++) pool.emplace_back(produce, thread);
  for (std::thread &thread : pool) thread.join();

  unsigned counted = 0;
  for (const Device &device : devices) counted += device.count();
  return verdict(counted == threads * launches);
}
