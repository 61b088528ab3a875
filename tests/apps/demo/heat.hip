// heat [STEPS=60]: spreads heat along a ring of cells, and checks the result against the same sums on the CPU.
// This is the program that `cargo xtask demo` traces.
#include "hip_workload.h"

constexpr unsigned CELLS = 4096, BLOCK = 256, BURNER_SPACING = 512, FLAME = 1 << 16;

__device__ unsigned this_cell() { return blockIdx.x * BLOCK + threadIdx.x; }

__host__ __device__ unsigned blend(const unsigned *heat, unsigned cell) {
  return (heat[(cell - 1) % CELLS] + 2 * heat[cell] + heat[(cell + 1) % CELLS]) / 4;
}

__global__ void set_ambient(unsigned *heat, unsigned level) { heat[this_cell()] = level; }
__global__ void fire_burners(unsigned *heat) { heat[threadIdx.x * BURNER_SPACING] += FLAME; }
__global__ void diffuse(const unsigned *heat, unsigned *next) { next[this_cell()] = blend(heat, this_cell()); }
template <unsigned Shift> __global__ void cool(unsigned *heat) { heat[this_cell()] -= heat[this_cell()] >> Shift; }

constexpr unsigned AMBIENT = 300, COOLING = 5;
bool fires(int step) { return step % 4 == 0; }
bool cools(int step) { return step % 10 == 9; }

std::vector<unsigned> on_gpu(int steps) {
  unsigned *heat, *next;
  CHECK(hipMalloc(&heat, CELLS * sizeof *heat));
  CHECK(hipMalloc(&next, CELLS * sizeof *next));
  set_ambient<<<CELLS / BLOCK, BLOCK>>>(heat, AMBIENT);
  for (int step = 0; step < steps; step++) {
    if (fires(step)) fire_burners<<<1, CELLS / BURNER_SPACING>>>(heat);
    diffuse<<<CELLS / BLOCK, BLOCK>>>(heat, next);
    std::swap(heat, next);
    if (cools(step)) cool<COOLING><<<CELLS / BLOCK, BLOCK>>>(heat);
  }
  CHECK(hipDeviceSynchronize());
  return fetch(heat, CELLS);
}

std::vector<unsigned> on_cpu(int steps) {
  std::vector<unsigned> heat(CELLS, AMBIENT), next(CELLS);
  for (int step = 0; step < steps; step++) {
    if (fires(step))
      for (unsigned cell = 0; cell < CELLS; cell += BURNER_SPACING) heat[cell] += FLAME;
    for (unsigned cell = 0; cell < CELLS; cell++) next[cell] = blend(heat.data(), cell);
    std::swap(heat, next);
    if (cools(step))
      for (unsigned &level : heat) level -= level >> COOLING;
  }
  return heat;
}

int main(int argc, char **argv) {
  const int steps = int_arg(argc, argv, 1, 60);
  return verdict(on_gpu(steps) == on_cpu(steps));
}
