// Copies, allocations and streams, beside another profiler's callback. With `kill`, it dies after its last wait.
#include "hip_workload.h"
#include <csignal>
#include <dlfcn.h>

EMBED(code, "module_first.co");

static const uint32_t STREAM_SYNCHRONIZE = 199;
static int rival_calls;

// As roctracer does it. Returns false in HIP 5.2, which has no such callback.
static bool register_rival() {
  auto set = (void (*)(int (*)(uint32_t, uint32_t, void *)))dlsym(RTLD_DEFAULT, "hipRegisterTracerCallback");
  if (!set) return false;
  set([](uint32_t domain, uint32_t id, void *) {
    rival_calls += domain == 3 && id == STREAM_SYNCHRONIZE;
    return -1;
  });
  return true;
}

int main(int argc, char **) {
  bool has_rival = register_rival();
  const size_t words = 1 << 18, bytes = 4 * words;
  unsigned *device, *host = host_zeros(words);
  CHECK(hipMalloc(&device, bytes));
  hipModule_t module;
  hipFunction_t kernel;
  CHECK(hipModuleLoadData(&module, code));
  CHECK(hipModuleGetFunction(&kernel, module, "first_kernel"));
  void *arguments[] = {&device};

  // On gfx90a the first engine only copies to the device, so HIP 7 would use a kernel for the stream that has it.
  CHECK(hipMemcpy(device, host, bytes / 4, hipMemcpyHostToDevice));
  // Stream N, which may have the address of the one before, runs N kernels between two copies.
  for (int number = 1; number <= 3; number++) {
    hipStream_t stream = new_stream();
    CHECK(hipMemcpyAsync(device, host, bytes, hipMemcpyHostToDevice, stream));
    for (int i = 0; i < number; i++) CHECK(hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
    CHECK(hipMemcpyAsync(host, device, bytes / 2, hipMemcpyDeviceToHost, stream));
    CHECK(hipStreamSynchronize(stream));
    if (argc > 1 && number == 3) raise(SIGKILL);
    CHECK(hipStreamDestroy(stream));
  }
  bool is_refused = hipSetDevice(99) == hipErrorInvalidDevice;
  // It returns a structure, through a hidden argument.
  bool is_intact = hipCreateChannelDesc(1, 2, 3, 4, hipChannelFormatKindFloat).w == 4;
  CHECK(hipFree(device));
  return verdict(*host == 6 && is_refused && is_intact && (!has_rival || rival_calls == 3));
}
