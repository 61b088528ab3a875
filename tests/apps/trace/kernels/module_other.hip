// One of two code objects that differ only in a name and a number, so that each fits where the other was.
#include <hip/hip_runtime.h>

extern "C" __global__ void other_kernel(unsigned *sum) { *sum += 10; }
