// Launches the smallest kernel through HIP.
#pragma once
#include "workload.h"
#include <hip/hip_runtime_api.h>

EMBED(code, "hang_kernels.co");

struct Launcher {
  hipFunction_t kernel;
  void *buffer;

  explicit Launcher(size_t bytes = 4096) {
    hipModule_t module;
    CHECK(hipInit(0));
    CHECK(hipModuleLoadData(&module, code));
    CHECK(hipModuleGetFunction(&kernel, module, "step"));
    CHECK(hipMalloc(&buffer, bytes));
  }

  void launch(hipStream_t stream = nullptr) {
    void *arguments[] = {&buffer};
    CHECK(hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
  }
};
