// many_queues [QUEUES=8] [PAUSE_US=20000]: a healthy program that keeps launching on so many hardware queues.
#include "workload.h"
#include <hip/hip_runtime_api.h>
#include <string>
#include <vector>

EMBED(code, "hang_kernels.co");

int main(int argc, char **argv) {
  std::vector<hipStream_t> streams(int_arg(argc, argv, 1, 8));
  const int pause_us = int_arg(argc, argv, 2, 20000);
  setenv("GPU_MAX_HW_QUEUES", std::to_string(streams.size()).c_str(), 1);
  hipModule_t module;
  hipFunction_t step;
  unsigned *counter;
  CHECK(hipInit(0));
  CHECK(hipModuleLoadData(&module, code));
  CHECK(hipModuleGetFunction(&step, module, "step"));
  CHECK(hipHostMalloc((void **)&counter, 4096, hipHostMallocCoherent));
  for (auto &stream : streams) CHECK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  void *arguments[] = {&counter};
  for (bool is_first = true;; is_first = false) {
    for (auto stream : streams) CHECK(hipModuleLaunchKernel(step, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
    for (auto stream : streams) CHECK(hipStreamSynchronize(stream));
    if (is_first) ready();
    usleep(pause_us);
  }
}
