// Loads module_first.co and module_other.co in turn, runs the kernel of each, and unloads it. It is a library, so
// that it brings the runtime along when it is opened, as PyTorch's does.
// build: library
#include "workload.h"
#include <hip/hip_runtime_api.h>
#include <string>

extern "C" bool run_modules(const char *folder, int rounds) {
  void *memory;
  CHECK(hipHostMalloc(&memory, sizeof(unsigned), hipHostMallocCoherent));
  unsigned *sum = static_cast<unsigned *>(memory);
  *sum = 0;
  for (int round = 0; round < rounds; round++)
    for (std::string name : {"first", "other"}) {
      hipModule_t module;
      hipFunction_t kernel;
      void *arguments[] = {&sum};
      CHECK(hipModuleLoad(&module, (folder + ("/module_" + name + ".co")).c_str()));
      CHECK(hipModuleGetFunction(&kernel, module, (name + "_kernel").c_str()));
      CHECK(hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
      CHECK(hipDeviceSynchronize());
      CHECK(hipModuleUnload(module));
    }
  return *sum == 11u * rounds;
}
