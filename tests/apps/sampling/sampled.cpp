// sampled STEP...: runs kernels that have one dominant loop, from code that exists only in memory, and checks them.
//   hot=N, waiting=N   launches that kernel, with N rounds
//   mixed=N            launches both, N times in turn, without waiting in between
//   until=FILE         launches `hot` and waits for it, again and again, until FILE exists
//   await=FILE         waits for the GPU, says READY, and sleeps until FILE exists
// build: only 7.2
#include "hip_workload.h"
#include <cstring>
#include <string>

EMBED(code, "sampled_kernels.co");

static hipModule_t module;
static unsigned *value, expected;

static void load() {
  hipDeviceProp_t device;
  CHECK(hipGetDeviceProperties(&device, 0));
  uint64_t twin_size = 0; // see EMBED()
  if (!strncmp(device.gcnArchName, "gfx942", 6)) memcpy(&twin_size, code_end, sizeof twin_size);
  const char *twin = code_end + sizeof twin_size;
  std::string image = twin_size ? std::string(twin, twin_size) : std::string(code, code_end);
  CHECK(hipModuleLoadData(&module, image.data()));
}

static void launch(const std::string &name, unsigned rounds) {
  hipFunction_t kernel;
  CHECK(hipModuleGetFunction(&kernel, module, name.c_str()));
  void *arguments[] = {&value, &rounds};
  CHECK(hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
  for (unsigned i = 0; i < rounds; i++) expected = name == "hot" ? expected * expected + i : expected + i;
  expected += name == "hot";
}

int main(int argc, char **argv) {
  load();
  value = device_zeros(1);
  for (int at = 1; at < argc; at++) {
    std::string step(argv[at], strcspn(argv[at], "="));
    const char *argument = argv[at] + step.size() + 1;
    if (step == "mixed") {
      for (int i = 0; i < atoi(argument); i++) launch("hot", 300 + i % 7 * 200), launch("waiting", 10 + i % 5 * 10);
    } else if (step == "until") {
      ready();
      for (; access(argument, F_OK); usleep(1000)) {
        launch("hot", 3000);
        CHECK(hipDeviceSynchronize());
      }
    } else if (step == "await") {
      CHECK(hipDeviceSynchronize());
      for (ready(); access(argument, F_OK);) usleep(5000);
    } else {
      launch(step, atoi(argument));
    }
  }
  return verdict(all_equal(value, 1, expected));
}
