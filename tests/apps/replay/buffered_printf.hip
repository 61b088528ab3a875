// Prints from a kernel into a buffer of HIP's, which HIP reads when the kernel has ended.
// build: only 7.2
// build: flags -mprintf-kind=buffered
#include "workload.h"
#include <hip/hip_runtime.h>

__global__ void say(int number) { printf("said %d\n", number); }

int main() {
  say<<<1, 1>>>(7);
  CHECK(hipDeviceSynchronize());
}
