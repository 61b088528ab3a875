// Kernels in roctx ranges, beside another profiler's callback. With `serve`, it goes on until the file `stop` exists.
// build: only 7.2
// build: link -lroctx64
#include "hip_workload.h"
#include <roctracer/roctx.h>
#include <string>
#include <thread>

EMBED(code, "module_first.co");
extern "C" void roctxRegisterTracerCallback(int (*)(uint32_t, uint32_t, void *));

static int rival_marks, marks;

static void mark(const char *text) { marks++, roctxMarkA(text); }

int main(int argc, char **) {
  // Before the runtime has started.
  roctxRegisterTracerCallback([](uint32_t, uint32_t operation, void *) { return rival_marks += operation == 0; });
  roctxRangePushA("whole");
  unsigned *sum = host_zeros(1);
  hipModule_t module;
  hipFunction_t kernel;
  CHECK(hipModuleLoadData(&module, code));
  CHECK(hipModuleGetFunction(&kernel, module, "first_kernel"));
  void *arguments[] = {&sum};
  auto launch = [&] { CHECK(hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr)); };

  if (argc > 1) {
    for (ready(); access("stop", F_OK); usleep(2000)) {
      roctxRangePushA("step"), mark("tick"), launch(), roctxRangePop();
      CHECK(hipDeviceSynchronize());
    }
    return verdict(rival_marks == marks);
  }
  launch();
  roctxRangePushA("aten::add \"'<b>\xff"), launch(), mark("here"), roctxRangePop();
  launch();
  roctxRangePop();
  launch();
  // One pop too many.
  bool is_refused = roctxRangePop() < 0;
  roctx_range_id_t request = roctxRangeStartA("request");
  launch();
  std::thread(roctxRangeStop, request).join();
  launch();
  roctxRangePushA(std::string(100000, 'x').c_str());
  CHECK(hipDeviceSynchronize());
  return verdict(*sum == 6 && is_refused && rival_marks == marks);
}
