// hip_hang SCENARIO: HIP programs that hang, and healthy ones that look as if they did. Each prints READY first.
#include "hip_module.h"
#include "scenario.h"
#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <thread>

EMBED(code, "hang_kernels.co");

// Keeps a frame of the test's own in every stack.
#define FRAME extern "C" __attribute__((noinline, optimize("no-optimize-sibling-calls")))

static hipModule_t module; // that of the GPU on which `start` last ran
static unsigned *counter, *shut;
static std::mutex journal, ledger;

static hipStream_t new_stream() {
  hipStream_t stream;
  CHECK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  return stream;
}

static void launch(const char *kernel, hipStream_t stream, unsigned *word, int times = 1) {
  hipFunction_t function;
  CHECK(hipModuleGetFunction(&function, module, kernel));
  void *arguments[] = {&word};
  while (times--) CHECK(hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
}

// Ends with every queue drained.
static hipStream_t start() {
  CHECK(hipInit(0));
  module = load_module(code, code_end);
  CHECK(hipHostMalloc((void **)&counter, 4096, hipHostMallocCoherent));
  shut = counter + 64;
  *counter = *shut = 0;
  release_on_signal(shut);
  hipStream_t stream = new_stream();
  launch("step", stream, counter, 2);
  CHECK(hipStreamSynchronize(stream));
  return stream;
}

FRAME void wait_for(hipStream_t stream) {
  ready();
  CHECK(hipStreamSynchronize(stream));
}

static void copy_to_host(hipStream_t stream) {
  const size_t bytes = 1 << 20;
  static void *device, *host;
  if (!device) {
    CHECK(hipMalloc(&device, bytes));
    CHECK(hipHostMalloc(&host, bytes, 0));
  }
  CHECK(hipMemcpyAsync(host, device, bytes, hipMemcpyDeviceToHost, stream));
}

static void wait_in(const char *kernel) {
  hipStream_t stream = start();
  launch(kernel, stream, shut);
  wait_for(stream);
}

// As large as a real job, in address space and in the number of mappings.
static void large() {
  hipStream_t stream = start();
  void *buffer;
  for (int i = 0; i < 500; i++) CHECK(hipMalloc(&buffer, 2 << 20));
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  for (int i = 0; i < 500; i++) CHECK(mmap(nullptr, 1 << 30, PROT_READ | (i % 2 * PROT_WRITE), flags, -1, 0) == MAP_FAILED);
  launch("all_reduce", stream, shut);
  wait_for(stream);
}

static void copy_behind(const char *kernel) {
  hipStream_t stream = start();
  launch(kernel, stream, shut);
  copy_to_host(stream);
  wait_for(stream);
}

// The same two collectives in the same order on two streams. Which of them gets to run depends on RANK.
static void two_collectives() {
  hipStream_t streams[] = {start(), new_stream()};
  launch("gate", streams[atoi(getenv("RANK")) % 2], shut);
  launch("all_reduce", streams[0], shut);
  launch("all_to_all", streams[1], shut);
  wait_for(streams[0]);
}

static void shared_queue() {
  setenv("GPU_MAX_HW_QUEUES", "1", 1);
  hipStream_t waiter = start(), opener = new_stream();
  launch("gate", waiter, shut);
  launch("later_step", opener, counter);
  launch("open_gate", opener, shut);
  wait_for(waiter);
}

static void event_behind_gate() {
  hipStream_t first = start(), second = new_stream();
  hipEvent_t event;
  CHECK(hipEventCreate(&event));
  launch("gate", first, shut);
  CHECK(hipEventRecord(event, first));
  CHECK(hipStreamWaitEvent(second, event, 0));
  launch("later_step", second, counter);
  wait_for(second);
}

FRAME void open_when_locked() {
  std::lock_guard<std::mutex> guard(journal);
  *shut = 1;
}

static void lock_across_wait() {
  hipStream_t stream = start();
  launch("gate", stream, shut);
  std::lock_guard<std::mutex> guard(journal);
  std::thread(open_when_locked).detach();
  wait_for(stream);
}

// The runtime holds the stream's lock while it waits.
static void runtime_lock() {
  static hipStream_t stream = start();
  launch("gate", stream, shut);
  std::thread([] {
    // The wait shows only by the time that it spins.
    for (clock_t before = clock(); clock() - before < CLOCKS_PER_SEC / 10;) usleep(10000);
    ready();
    launch("open_gate", stream, shut);
  }).detach();
  CHECK(hipStreamSynchronize(stream));
}

static void full_ring() {
  setenv("ROC_AQL_QUEUE_SIZE", "64", 1);
  hipStream_t stream = start();
  launch("gate", stream, shut);
  ready();
  launch("later_step", stream, counter, 20000);
}

FRAME void lock_both(std::mutex &first, std::mutex &second) {
  static std::atomic<int> holders;
  first.lock();
  if (++holders == 2) ready();
  while (holders < 2) usleep(1000);
  second.lock();
}

static void lock_cycle() {
  start();
  std::thread other([] { lock_both(ledger, journal); });
  lock_both(journal, ledger);
}

// Frame pointers, which a thread that sleeps does not show.
static __attribute__((noinline, optimize("O0"))) void read_unoptimized(std::shared_mutex &table) { table.lock_shared(); }

static void join_cycle() {
  start();
  static std::shared_mutex table;
  table.lock();
  std::thread reader(read_unoptimized, std::ref(table));
  ready();
  reader.join();
}

FRAME void upload_metrics(hipStream_t, hipError_t, void *) { sleep_for_ever(); }

static void wait_behind(hipStreamCallback_t callback) {
  hipStream_t stream = start();
  launch("step", stream, counter);
  CHECK(hipStreamAddCallback(stream, callback, nullptr, 0));
  launch("later_step", stream, counter);
  wait_for(stream);
}

static void slow_callback() { wait_behind(upload_metrics); }

// It ends in a jump, and so leaves no frame.
static void callback_waits() {
  wait_behind([](hipStream_t, hipError_t, void *) { (void)hipDeviceSynchronize(); });
}

static void many_steps() {
  hipStream_t stream = start();
  launch("step", stream, counter, 20);
  launch("later_step", stream, counter, 30);
  wait_for(stream);
}

static void one_copy() {
  hipStream_t stream = start();
  copy_to_host(stream);
  wait_for(stream);
}

static void copies() {
  hipStream_t stream = start();
  for (int i = 0;; i++) {
    copy_to_host(stream);
    if (i == 0) ready();
    CHECK(hipStreamSynchronize(stream));
  }
}

static void allocate() {
  hipStream_t stream = start();
  launch("later_step", stream, counter);
  CHECK(hipStreamSynchronize(stream));
  ready();
  void *buffer;
  CHECK(hipMalloc(&buffer, 64 << 20));
}

FRAME void drain_at_exit() {
  ready();
  CHECK(hipDeviceSynchronize());
}

static void gate_at_exit() {
  hipStream_t stream = start();
  launch("gate", stream, shut);
  atexit(drain_at_exit);
}

static void fork_and_exit() {
  start();
  // The child inherits this lock, and not the thread that holds it.
  std::atomic<bool> held{};
  std::thread([&] {
    journal.lock();
    held = true;
    sleep_for_ever();
  }).detach();
  while (!held) usleep(1000);
  if (fork() == 0) {
    atexit([] {
      ready();
      journal.lock();
      _exit(0);
    });
    exit(0);
  }
  wait(nullptr);
}

FRAME void wait_for_build_lock() {
  ready();
  while (access("/", F_OK) == 0) usleep(100000);
}

static void stale_lock_file() {
  start();
  wait_for_build_lock();
}

static void busy() {
  hipStream_t stream = start();
  ready();
  for (;;) {
    launch("step", stream, counter);
    CHECK(hipStreamSynchronize(stream));
    usleep(2000);
  }
}

// Nobody waits for it, as with a kernel that serves requests.
static void persistent() {
  hipStream_t stream = start();
  launch("gate", stream, shut);
  ready();
  sleep_for_ever();
}

// A collective that ends at once, and then the kernel that is to hang.
static void after_all_reduce(const char *kernel) {
  hipStream_t stream = start();
  launch("all_reduce", stream, counter);
  launch(kernel, stream, shut);
  wait_for(stream);
}

// Its last kernel reaches only device memory, so that it can be replayed.
static void device_step() {
  hipStream_t stream = start();
  unsigned *word;
  CHECK(hipMalloc((void **)&word, 4096));
  launch("later_step", stream, word);
  wait_for(stream);
}

// Hangs once there is a file called "hang", until SIGUSR1.
static void hang_beside_resident() {
  hipStream_t stream = start();
  shut[64] = 0;
  launch("resident", new_stream(), shut + 64);
  ready();
  while (access("hang", F_OK)) usleep(20000);
  journal.lock();
  std::thread(open_when_locked).detach();
  launch("gate", stream, shut);
  CHECK(hipStreamSynchronize(stream));
  journal.unlock();
  sleep_for_ever();
}

// Of four GPUs with a thread each, the third never comes to the collective.
static void thread_per_gpu() {
  hipStream_t streams[4];
  for (int gpu = 0; gpu < 4; gpu++) {
    CHECK(hipSetDevice(gpu));
    streams[gpu] = start();
    if (gpu != 2) launch("all_reduce", streams[gpu], shut);
  }
  for (int gpu = 0; gpu < 4; gpu++)
    std::thread([=] {
      CHECK(hipSetDevice(gpu));
      if (gpu == 2) wait_for_build_lock();
      CHECK(hipStreamSynchronize(streams[gpu]));
    }).detach();
  sleep_for_ever();
}

// Ranks that have no variable to show it, and that only share memory.
static void forked_ranks() {
  mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (int rank = 0; rank < 2; rank++)
    if (fork() == 0) return wait_in("all_reduce");
  stale_lock_file();
}

// As multiprocessing does it: the rank is set after the start, where /proc does not show it.
static void ranks_set_late() {
  bool is_child = fork() == 0;
  setenv("RANK", is_child ? "1" : "0", 1);
  is_child ? stale_lock_file() : wait_in("all_reduce");
}

// The process lives on without its main thread, whose folder in /proc then shows nothing.
static void main_thread_ends() {
  std::thread([] { wait_in("gate"); }).detach();
  syscall(SYS_exit, 0);
}

int main(int argc, char **argv) {
  return run_scenario({{"gate", [] { wait_in("gate"); }},
                       {"all_reduce", [] { wait_in("all_reduce"); }},
                       {"all_to_all", [] { wait_in("all_to_all"); }},
                       {"copy_behind_all_reduce", [] { copy_behind("all_reduce"); }},
                       {"gate_after_all_reduce", [] { after_all_reduce("gate"); }},
                       {"step_after_all_reduce", [] { after_all_reduce("later_step"); }},
                       {"device_step", device_step},
                       {"hang_beside_resident", hang_beside_resident},
                       {"thread_per_gpu", thread_per_gpu},
                       {"large", large},
                       {"two_collectives", two_collectives},
                       {"shared_queue", shared_queue},
                       {"event_behind_gate", event_behind_gate},
                       {"lock_across_wait", lock_across_wait},
                       {"runtime_lock", runtime_lock},
                       {"full_ring", full_ring},
                       {"callback_waits", callback_waits},
                       {"lock_cycle", lock_cycle},
                       {"join_cycle", join_cycle},
                       {"slow_callback", slow_callback},
                       {"many_steps", many_steps},
                       {"one_copy", one_copy},
                       {"copies", copies},
                       {"allocate", allocate},
                       {"gate_at_exit", gate_at_exit},
                       {"fork_and_exit", fork_and_exit},
                       {"stale_lock_file", stale_lock_file},
                       {"never_opens_gpu", wait_for_build_lock},
                       {"main_thread_ends", main_thread_ends},
                       {"busy", busy},
                       {"persistent", persistent},
                       {"forked_ranks", forked_ranks},
                       {"ranks_set_late", ranks_set_late}},
                      argc, argv);
}
