// soak_replay SEED [INTERFERENCE...]: random kernels whose effect is known, while the host and the device get in their way.
// build: only 7.2
#include "hip_workload.h"
#include <atomic>
#include <functional>
#include <random>
#include <set>
#include <string>
#include <thread>

constexpr unsigned WIDTH = 64;
constexpr unsigned BUFFERS = 3;
constexpr unsigned LAUNCHES = 8;
// Each buffer has this many words behind the kernels' own, for the CPU to store into.
constexpr unsigned SPARE = 4096;

__device__ unsigned variable[WIDTH];

__device__ void mix(unsigned *x, unsigned rounds) {
  for (unsigned i = 0; i < rounds; i++) asm volatile("s_nop 0");
  x[threadIdx.x] = 3 * x[threadIdx.x] + threadIdx.x + 1;
}
extern "C" __global__ void step(unsigned *x, unsigned rounds) { mix(x, rounds); }
extern "C" __global__ void step_through(unsigned **table, unsigned which, unsigned rounds) { mix(table[which], rounds); }
extern "C" __global__ void step_variable(unsigned rounds) { mix(variable, rounds); }
extern "C" __global__ void step_and_post(unsigned *x, unsigned **box, unsigned rounds) {
  if (threadIdx.x == 0) atomicAdd_system(*box, 1);
  mix(x, rounds);
}
extern "C" __global__ void bystander(unsigned *x) { x[threadIdx.x] += 1; }

static std::atomic<bool> is_over;
static std::atomic<bool> is_right{true};
static std::vector<std::thread> threads;

static void expect(bool holds, const char *what) {
  if (!holds) fprintf(stderr, "wrong: %s\n", what), is_right = false;
}

// Calls `act` with 0, 1 and so on, after random pauses, until the kernels have ended. `check` then gets the count.
static void meanwhile(unsigned seed, unsigned longest_pause, std::function<void(unsigned)> act,
                      std::function<void(unsigned)> check = [](unsigned) {}) {
  threads.emplace_back([=] {
    std::minstd_rand dice(seed);
    unsigned count = 0;
    for (; usleep(dice() % longest_pause), !is_over && count < SPARE; count++) act(count);
    check(count);
  });
}

static void store_into(unsigned *words, std::mt19937 &dice) {
  const unsigned pauses[] = {1000, 10000, 60000};
  meanwhile(
      dice(), pauses[dice() % 3], [=](unsigned count) { ((volatile unsigned *)words)[count] = 7; },
      [=](unsigned count) {
        CHECK(hipDeviceSynchronize());
        expect(all_equal(words, count, 7), "the CPU's stores");
      });
}

static void launch_bystanders(std::mt19937 &dice) {
  unsigned *y = device_zeros(WIDTH);
  hipStream_t stream = new_stream();
  meanwhile(
      dice(), 10000, [=](unsigned) { bystander<<<1, WIDTH, 0, stream>>>(y); },
      [=](unsigned count) {
        CHECK(hipStreamSynchronize(stream));
        expect(all_equal(y, WIDTH, count), "the other stream's kernels");
      });
}

static void copy_through(unsigned *word, std::mt19937 &dice) {
  unsigned *pinned = host_zeros(2);
  hipStream_t stream = new_stream();
  meanwhile(dice(), 20000, [=](unsigned count) {
    pinned[0] = count + 1;
    CHECK(hipMemcpyAsync(word, pinned, 4, hipMemcpyHostToDevice, stream));
    CHECK(hipMemcpyAsync(pinned + 1, word, 4, hipMemcpyDeviceToHost, stream));
    CHECK(hipStreamSynchronize(stream));
    expect(pinned[1] == count + 1, "a copy");
  });
}

static void allocate(std::mt19937 &dice) {
  meanwhile(dice(), 20000, [](unsigned count) {
    unsigned *y = device_zeros(WIDTH << count % 12);
    expect(all_equal(y, WIDTH, 0), "a new buffer");
    CHECK(hipFree(y));
  });
}

int main(int argc, char **argv) {
  std::mt19937 dice(int_arg(argc, argv, 1, 0));
  const std::set<std::string> wanted(argv + 2, argv + argc);
  unsigned *buffers[BUFFERS + 1];
  for (unsigned i = 0; i < BUFFERS; i++) buffers[i] = device_zeros(WIDTH + SPARE);
  CHECK(hipGetSymbolAddress((void **)&buffers[BUFFERS], HIP_SYMBOL(variable)));
  auto table = (unsigned **)device_zeros(2 * BUFFERS);
  CHECK(hipMemcpy(table, buffers, BUFFERS * sizeof *buffers, hipMemcpyHostToDevice));
  unsigned *box = host_zeros(1);
  auto stored_box = (unsigned **)device_zeros(2);
  CHECK(hipMemcpy(stored_box, &box, sizeof box, hipMemcpyHostToDevice));
  hipStream_t stream = new_stream();

  unsigned received = 0;
  if (wanted.count("mailbox")) {
    meanwhile(dice(), 1000, [&](unsigned) { received += __atomic_exchange_n(box, 0, __ATOMIC_SEQ_CST); });
  }
  if (wanted.count("stores-elsewhere")) store_into(device_zeros(SPARE), dice);
  if (wanted.count("stores-beside")) store_into(buffers[0] + WIDTH, dice);
  if (wanted.count("bystanders")) launch_bystanders(dice);
  if (wanted.count("copies")) copy_through(buffers[1] + WIDTH, dice);
  if (wanted.count("allocations")) allocate(dice);

  std::vector<std::vector<unsigned>> expected(BUFFERS + 1, std::vector<unsigned>(WIDTH));
  unsigned posted = 0;
  for (unsigned launch = 0; launch < LAUNCHES; launch++) {
    unsigned which = dice() % BUFFERS;
    const unsigned rounds = dice() % 2 ? 0 : dice() % 20000;
    switch (dice() % (wanted.count("mailbox") ? 4 : 3)) {
      case 0: step<<<1, WIDTH, 0, stream>>>(buffers[which], rounds); break;
      case 1: step_through<<<1, WIDTH, 0, stream>>>(table, which, rounds); break;
      case 2: step_variable<<<1, WIDTH, 0, stream>>>(rounds), which = BUFFERS; break;
      case 3: step_and_post<<<1, WIDTH, 0, stream>>>(buffers[which], stored_box, rounds), posted++; break;
    }
    for (unsigned i = 0; i < WIDTH; i++) expected[which][i] = 3 * expected[which][i] + i + 1;
    if (dice() % 2) CHECK(hipStreamSynchronize(stream));
  }
  CHECK(hipStreamSynchronize(stream));
  is_over = true;
  for (auto &thread : threads) thread.join();

  expect(received + *box == posted, "the messages");
  for (unsigned i = 0; i <= BUFFERS; i++) expect(fetch(buffers[i], WIDTH) == expected[i], "the kernels' results");
  return verdict(is_right);
}
