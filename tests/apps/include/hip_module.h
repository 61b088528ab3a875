// Loads a code object of EMBED() through HIP.
#pragma once
#include "workload.h"
#include <cstdint>
#include <cstring>
#include <hip/hip_runtime_api.h>

// Loads it on the current GPU, or its twin if that is a gfx942.
inline hipModule_t load_module(const char *code, const char *code_end) {
  int gpu;
  hipDeviceProp_t properties;
  CHECK(hipGetDevice(&gpu));
  CHECK(hipGetDeviceProperties(&properties, gpu));
  uint64_t twin_size;
  memcpy(&twin_size, code_end, sizeof twin_size);
  // The twin is copied because it is not aligned. HIP may read the copy for as long as the module lives.
  if (twin_size && !strncmp(properties.gcnArchName, "gfx942", 6))
    code = (const char *)memcpy(malloc(twin_size), code_end + sizeof twin_size, twin_size);
  hipModule_t module;
  CHECK(hipModuleLoadData(&module, code));
  return module;
}
