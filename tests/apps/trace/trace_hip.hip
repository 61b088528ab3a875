// HIP programs whose recordings are checked in detail. The first argument picks one.
#include "hip_workload.h"
#include <csignal>
#include <string>
#include <sys/wait.h>
#include <thread>

extern "C" __global__ void tick(unsigned *count) {
  if (threadIdx.x + blockIdx.x == 0) *count += 1;
}

extern "C" __global__ void chain(unsigned *state, unsigned node) { *state = *state * 31 + node; }

extern "C" __global__ void endless(volatile unsigned *flag) {
  *flag = 1;
  while (*flag) {}
}

namespace shapes {
template <class T> struct Box {};
template <class T, int N> __global__ void scale(unsigned *count, Box<T>) { atomicAdd(count, N); }
} // namespace shapes

static bool templates() {
  unsigned *count = host_zeros(1);
  shapes::scale<float, 2><<<dim3(2, 3, 4), dim3(4, 2, 1)>>>(count, {});
  shapes::scale<shapes::Box<long>, 3><<<1, 1, 128>>>(count, {});
  CHECK(hipDeviceSynchronize());
  return *count == 2 * 24 * 8 + 3;
}

// Thread N launches workgroups of N, on a stream of its own, and prints "thread N is TID".
static bool threads() {
  unsigned *counts = host_zeros(13);
  std::vector<std::thread> pool;
  for (int number = 1; number <= 12; number++)
    pool.emplace_back([=] {
      printf("thread %d is %d\n", number, gettid());
      hipStream_t stream = new_stream();
      for (int i = 0; i < 100; i++) tick<<<1, number, 0, stream>>>(counts + number);
      CHECK(hipStreamSynchronize(stream));
    });
  for (std::thread &thread : pool) thread.join();
  return std::count(counts, counts + 13, 100) == 12;
}

// The program's device N runs workgroups of N + 1.
static bool gpus() {
  int count;
  CHECK(hipGetDeviceCount(&count));
  unsigned *counts = host_zeros(count);
  for (int launch = 0; launch < 3 * count; launch++) {
    CHECK(hipSetDevice(launch % count));
    tick<<<1, launch % count + 1>>>(counts + launch % count);
    CHECK(hipDeviceSynchronize());
  }
  return std::count(counts, counts + count, 3) == count;
}

// Replays each graph, given by its number of nodes, three times. The result depends on the order of the nodes.
static bool graphs(char **sizes) {
  unsigned *state = host_zeros(1), expected = 0;
  hipStream_t stream = new_stream();
  for (; *sizes; sizes++) {
    hipGraph_t graph;
    hipGraphExec_t executable;
    CHECK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    for (int node = 0; node < atoi(*sizes); node++) chain<<<1, 1, 0, stream>>>(state, node);
    CHECK(hipStreamEndCapture(stream, &graph));
    CHECK(hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0));
    for (int replay = 0; replay < 3; replay++) {
      CHECK(hipGraphLaunch(executable, stream));
      for (int node = 0; node < atoi(*sizes); node++) expected = expected * 31 + node;
    }
    CHECK(hipStreamSynchronize(stream));
  }
  return *state == expected;
}

// The program's own events still measure its kernels.
static bool events() {
  unsigned *flag = host_zeros(1);
  hipEvent_t start, end;
  CHECK(hipEventCreate(&start));
  CHECK(hipEventCreate(&end));
  CHECK(hipEventRecord(start, nullptr));
  endless<<<1, 1>>>(flag);
  CHECK(hipEventRecord(end, nullptr));
  while (!__atomic_load_n(flag, __ATOMIC_ACQUIRE)) usleep(100);
  usleep(20000);
  __atomic_store_n(flag, 0, __ATOMIC_RELEASE);
  CHECK(hipEventSynchronize(end));
  float milliseconds;
  CHECK(hipEventElapsedTime(&milliseconds, start, end));
  return milliseconds >= 19;
}

// Forks while another thread launches. The children use no GPU.
static bool forks() {
  unsigned *count = host_zeros(1);
  tick<<<1, 1>>>(count);
  std::thread launcher([=] {
    for (int i = 1; i < 500; i++) tick<<<1, 1>>>(count);
    CHECK(hipDeviceSynchronize());
  });
  bool correct = true;
  for (int i = 0; i < 8; i++) {
    int status, child = fork();
    if (!child) i % 2 ? _exit(0) : (void)raise(SIGTERM);
    correct &= waitpid(child, &status, 0) == child && status == (i % 2 ? 0 : SIGTERM);
  }
  launcher.join();
  return correct && *count == 500;
}

// Waits for 100 kernels, starts one that never ends, and leaves in the given way.
static void leave(const std::string &how, char *program) {
  unsigned *words = host_zeros(2);
  for (int i = 0; i < 100; i++) tick<<<1, 1>>>(words);
  CHECK(hipDeviceSynchronize());
  endless<<<1, 1>>>(words + 1);
  while (!__atomic_load_n(words + 1, __ATOMIC_ACQUIRE)) usleep(100);
  if (how == "exec") execl(program, program, "templates", nullptr);
  if (how == "terminate") raise(SIGTERM);
  if (how == "kill") raise(SIGKILL);
  _exit(7);
}

int main(int argc, char **argv) {
  std::string mode = argc > 1 ? argv[1] : "";
  if (mode == "templates") return verdict(templates());
  if (mode == "threads") return verdict(threads());
  if (mode == "gpus") return verdict(gpus());
  if (mode == "graphs") return verdict(graphs(argv + 2));
  if (mode == "events") return verdict(events());
  if (mode == "forks") return verdict(forks());
  if (mode == "leave" && argc == 3) leave(argv[2], argv[0]);
  fputs("usage: trace_hip templates|threads|gpus|graphs NODES...|events|forks|leave exit|exec|terminate|kill\n",
        stderr);
  return 2;
}
