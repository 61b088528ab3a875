// Kernels for soak_job, under names like those of real ones. Each takes two words, and sets the second as it begins.
// build: only 7.2
#include <hip/hip_runtime.h>

// These run until the first word is set.
#define LOOPING(name)                                  \
  __global__ void name(volatile unsigned *words) {     \
    words[1] = 1;                                      \
    while (words[0] == 0) __builtin_amdgcn_s_sleep(127); \
  }
#define STRAIGHT(name) \
  __global__ void name(volatile unsigned *words) { words[1] = 1; }

extern "C" {
STRAIGHT(scale_rows)
STRAIGHT(broadcast_add)
STRAIGHT(reduce_pair)
STRAIGHT(rms_norm)

LOOPING(attention_forward)
LOOPING(small_reduce_kernel)
LOOPING(broadcast_bias)
LOOPING(scatter_reduce_rows)
LOOPING(overall_gather)
LOOPING(Cijk_Ailk_Bljk_HHS)

// These stand in for collectives, as does vllm's below.
LOOPING(ncclDevKernel_Generic_4)
LOOPING(mscclKernel_Sum_half)
LOOPING(ring_all_reduce)
LOOPING(oneshotallreduce)
LOOPING(AllGatherKernel)
LOOPING(moe_all_to_all)
LOOPING(reduce_scatter_bf16)
}

namespace at::native {
template <int> LOOPING(reduce_columns)
template __global__ void reduce_columns<512>(volatile unsigned *);
}

namespace vllm {
template <int> LOOPING(cross_device_reduce_1stage)
template __global__ void cross_device_reduce_1stage<8>(volatile unsigned *);
}
