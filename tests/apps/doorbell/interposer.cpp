// A tracer that virtualizes the doorbell, with a fault left in: when it has nothing to publish, it passes the
// program's doorbell on to the device. Load it with HSA_TOOLS_LIB. INTERPOSER_FAULT=0 switches the fault off.
//
// Producers reserve from a shadow write index. At their doorbell it takes the finished packets out of the ring,
// raises each dispatch's completion signal by one, and puts them back. A thread lowers the signals afterwards.
// build: library
// build: flags -DAMD_INTERNAL_BUILD
#include "workload.h"
#include <atomic>
#include <condition_variable>
#include <deque>
#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_api_trace.h>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

using Packet = hsa_kernel_dispatch_packet_t;

static CoreApiTable next;
static bool has_fault;
static std::atomic<unsigned> kernels;

struct Raised {
  hsa_signal_t signal;
  hsa_signal_value_t value;
  bool is_borrowed;
};

// Waits for the batches of one queue, oldest first, and lets the program see that they have ended.
class Completions {
public:
  Raised raise(Packet &packet) {
    kernels++;
    bool is_borrowed = !packet.completion_signal.handle;
    if (is_borrowed) packet.completion_signal = borrow();
    next.hsa_signal_add_screlease_fn(packet.completion_signal, 1);
    return {packet.completion_signal, next.hsa_signal_load_scacquire_fn(packet.completion_signal), is_borrowed};
  }

  void watch(std::vector<Raised> batch) {
    std::lock_guard lock(mutex);
    batches.push_back(std::move(batch));
    changed.notify_one();
  }

  ~Completions() {
    mutex.lock(), is_closing = true, mutex.unlock();
    changed.notify_one();
    waiter.join();
    for (hsa_signal_t signal : pool) next.hsa_signal_destroy_fn(signal);
  }

private:
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::vector<Raised>> batches;
  std::vector<hsa_signal_t> pool;
  bool is_closing = false;
  std::thread waiter{[this] { wait_for_batches(); }};

  hsa_signal_t borrow() {
    std::lock_guard lock(mutex);
    if (pool.empty()) CHECK(next.hsa_signal_create_fn(0, 0, nullptr, &pool.emplace_back()));
    hsa_signal_t signal = pool.back();
    pool.pop_back();
    return signal;
  }

  void wait_for_batches() {
    for (std::unique_lock lock(mutex);; batches.pop_front()) {
      changed.wait(lock, [&] { return is_closing || !batches.empty(); });
      if (batches.empty()) return;
      Raised last = batches.front().back();
      lock.unlock();
      while (next.hsa_signal_wait_scacquire_fn(last.signal, HSA_SIGNAL_CONDITION_LT, last.value, UINT64_MAX,
                                               HSA_WAIT_STATE_BLOCKED) >= last.value) {}
      lock.lock();
      for (const Raised &raised : batches.front())
        if (raised.is_borrowed) pool.push_back(raised.signal);
        else next.hsa_signal_subtract_screlease_fn(raised.signal, 1);
    }
  }
};

class Queue {
public:
  std::atomic<uint64_t> shadow;

  explicit Queue(const hsa_queue_t *queue)
      : shadow(next.hsa_queue_load_write_index_scacquire_fn(queue)), queue(queue), scanned(shadow), submitted(shadow) {}

  void doorbell(hsa_signal_value_t value) {
    std::lock_guard lock(mutex);
    std::vector<Packet> packets = take_out();
    if (packets.empty()) {
      if (has_fault) ring(value);
      else if (submitted) ring(submitted - 1);
      return;
    }
    std::vector<Raised> batch;
    for (Packet &packet : packets) {
      if (type(packet.header) == HSA_PACKET_TYPE_KERNEL_DISPATCH) batch.push_back(completions.raise(packet));
      put_back(packet);
    }
    next.hsa_queue_store_write_index_screlease_fn(queue, submitted);
    ring(submitted - 1);
    if (!batch.empty()) completions.watch(std::move(batch));
  }

private:
  const hsa_queue_t *queue;
  std::mutex mutex;
  uint64_t scanned, submitted;
  Completions completions;

  static int type(uint16_t header) { return header & 0xff; }
  Packet &slot(uint64_t index) { return static_cast<Packet *>(queue->base_address)[index % queue->size]; }
  uint64_t read_index() { return next.hsa_queue_load_read_index_scacquire_fn(queue); }

  // Neither inlined nor a tail call, so that the stack that rang shows this library.
  __attribute__((noinline)) void ring(hsa_signal_value_t value) {
    next.hsa_signal_store_screlease_fn(queue->doorbell_signal, value);
    asm volatile("");
  }

  std::vector<Packet> take_out() {
    std::vector<Packet> packets;
    for (uint64_t end = std::min(shadow.load(), read_index() + queue->size); scanned < end; scanned++) {
      Packet &packet = slot(scanned);
      if (type(__atomic_load_n(&packet.header, __ATOMIC_ACQUIRE)) == HSA_PACKET_TYPE_INVALID) break;
      packets.push_back(packet);
      __atomic_store_n(&packet.header, HSA_PACKET_TYPE_INVALID, __ATOMIC_RELEASE);
    }
    return packets;
  }

  void put_back(const Packet &packet) {
    // Waits for room. Once the device has read past what was submitted, this underflows and never ends.
    while (submitted - read_index() >= queue->size) usleep(100);
    Packet &target = slot(submitted++);
    memcpy(&target.setup, &packet.setup, sizeof packet - sizeof packet.header);
    __atomic_store_n(&target.header, packet.header, __ATOMIC_RELEASE);
  }
};

// Never destroyed, as the runtime may call until the process ends.
static auto &queues = *new std::map<const hsa_queue_t *, Queue>;
static std::mutex queues_mutex;

static std::atomic<uint64_t> &shadow_of(const hsa_queue_t *queue) {
  std::lock_guard lock(queues_mutex);
  return queues.try_emplace(queue, queue).first->second.shadow;
}

static Queue *rung_by(hsa_signal_t handle) {
  auto *signal = reinterpret_cast<amd_signal_t *>(handle.handle);
  if (signal->kind != AMD_SIGNAL_KIND_DOORBELL && signal->kind != AMD_SIGNAL_KIND_LEGACY_DOORBELL) return nullptr;
  std::lock_guard lock(queues_mutex);
  auto found = queues.find(&signal->queue_ptr->hsa_queue);
  return found == queues.end() ? nullptr : &found->second;
}

template <auto entry> static void store_signal(hsa_signal_t signal, hsa_signal_value_t value) {
  if (Queue *queue = rung_by(signal)) queue->doorbell(value);
  else (next.*entry)(signal, value);
}

static hsa_status_t destroy_queue(hsa_queue_t *queue) {
  std::unique_lock lock(queues_mutex);
  auto state = queues.extract(queue);
  lock.unlock();
  state = {};
  return next.hsa_queue_destroy_fn(queue);
}

extern "C" bool OnLoad(HsaApiTable *tables, uint64_t, uint64_t, const char *const *) {
  const char *setting = getenv("INTERPOSER_FAULT");
  has_fault = !setting || strcmp(setting, "0");
  CoreApiTable &core = *tables->core_;
  next = core;
  atexit([] { fprintf(stderr, "the tool saw %u kernels\n", +kernels); });

  core.hsa_queue_destroy_fn = destroy_queue;
  core.hsa_queue_load_write_index_relaxed_fn = core.hsa_queue_load_write_index_scacquire_fn =
      [](const hsa_queue_t *queue) { return shadow_of(queue).load(); };
  core.hsa_queue_store_write_index_relaxed_fn = core.hsa_queue_store_write_index_screlease_fn =
      [](const hsa_queue_t *queue, uint64_t index) { shadow_of(queue) = index; };
  core.hsa_queue_add_write_index_relaxed_fn = core.hsa_queue_add_write_index_scacquire_fn =
      core.hsa_queue_add_write_index_screlease_fn = core.hsa_queue_add_write_index_scacq_screl_fn =
          [](const hsa_queue_t *queue, uint64_t slots) { return shadow_of(queue).fetch_add(slots); };
  core.hsa_queue_cas_write_index_relaxed_fn = core.hsa_queue_cas_write_index_scacquire_fn =
      core.hsa_queue_cas_write_index_screlease_fn = core.hsa_queue_cas_write_index_scacq_screl_fn =
          [](const hsa_queue_t *queue, uint64_t expected, uint64_t index) {
            shadow_of(queue).compare_exchange_strong(expected, index);
            return expected;
          };
  core.hsa_signal_store_relaxed_fn = store_signal<&CoreApiTable::hsa_signal_store_relaxed_fn>;
  core.hsa_signal_store_screlease_fn = store_signal<&CoreApiTable::hsa_signal_store_screlease_fn>;
  core.hsa_signal_silent_store_relaxed_fn = store_signal<&CoreApiTable::hsa_signal_silent_store_relaxed_fn>;
  core.hsa_signal_silent_store_screlease_fn = store_signal<&CoreApiTable::hsa_signal_silent_store_screlease_fn>;
  return true;
}

extern "C" void OnUnload() { queues.clear(); }
