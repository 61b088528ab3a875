// soak_streams streams|transpose THREADS LAUNCHES SYNC_EVERY SEED: each thread launches on a stream of its own, on
// one of the GPUs in turn. It either counts or transposes a matrix to and fro, and checks the result.
#include "hip_workload.h"
#include <atomic>
#include <numeric>
#include <string>
#include <thread>

constexpr unsigned TILE = 4, SIDE = 8, CELLS = SIDE * SIDE;

extern "C" __global__ void add_one(const unsigned *from, unsigned *to) { to[threadIdx.x] = from[threadIdx.x] + 1; }

// Also adds one, so that no two launches undo each other.
extern "C" __global__ void transpose(const unsigned *from, unsigned *to) {
  __shared__ unsigned tile[TILE][TILE];
  tile[threadIdx.y][threadIdx.x] = from[(blockIdx.y * TILE + threadIdx.y) * SIDE + blockIdx.x * TILE + threadIdx.x];
  __syncthreads();
  to[(blockIdx.x * TILE + threadIdx.y) * SIDE + blockIdx.y * TILE + threadIdx.x] = tile[threadIdx.x][threadIdx.y] + 1;
}

int main(int argc, char **argv) {
  const bool transposes = argc > 1 && argv[1] == std::string("transpose");
  const unsigned threads = int_arg(argc, argv, 2, 16), launches = int_arg(argc, argv, 3, 40),
                 sync_every = int_arg(argc, argv, 4, 4), first_seed = int_arg(argc, argv, 5, 0);
  int gpus;
  CHECK(hipGetDeviceCount(&gpus));
  unsigned *matrices = host_zeros(2 * CELLS * threads);

  std::atomic<bool> correct{true};
  auto work = [&](unsigned thread) {
    CHECK(hipSetDevice(thread % gpus));
    CHECK(hipSetDeviceFlags(hipDeviceScheduleBlockingSync)); // spinning would starve the simulator
    hipStream_t stream = new_stream();
    unsigned *from = matrices + 2 * CELLS * thread, *to = from + CELLS, seed = first_seed + thread;
    std::iota(from, to, 0);
    for (unsigned launched = 1; launched <= launches; launched++, std::swap(from, to)) {
      if (transposes) transpose<<<dim3(SIDE / TILE, SIDE / TILE), dim3(TILE, TILE), 0, stream>>>(from, to);
      else add_one<<<1, CELLS, 0, stream>>>(from, to);
      if (launched % sync_every == 0 || launched == launches) CHECK(hipStreamSynchronize(stream));
      if (rand_r(&seed) % 16 == 0) usleep(rand_r(&seed) % 300);
    }
    for (unsigned cell = 0; cell < CELLS; cell++)
      if (from[cell] != launches + (transposes && launches % 2 ? cell % SIDE * SIDE + cell / SIDE : cell))
        correct = false;
    CHECK(hipStreamDestroy(stream));
  };
  std::vector<std::thread> pool;
  for (unsigned thread = 0; thread < threads; thread++) pool.emplace_back(work, thread);
  for (std::thread &thread : pool) thread.join();
  return verdict(correct);
}
