// Kernels in roctx ranges, beside another profiler's callback. With `serve`, it goes on until the file `stop` exists.
// With `retake`, the profiler sets its callback anew for each of 60 ranges, as roctracer does when it starts. With
// `seize`, it does so in a way that no tool can see.
// build: only 7.2
// build: link -lroctx64
#include "hip_workload.h"
#include <dlfcn.h>
#include <roctracer/roctx.h>
#include <string>
#include <thread>

EMBED(code, "module_first.co");
extern "C" void roctxRegisterTracerCallback(int (*)(uint32_t, uint32_t, void *));

static int rival_marks, marks;

static void mark(const char *text) { marks++, roctxMarkA(text); }

static int rival(uint32_t, uint32_t operation, void *) { return rival_marks += operation == 0; }

static bool retake(decltype(dlsym) *look_up) {
  void *roctx = dlopen("libroctx64.so.4", RTLD_LAZY | RTLD_NOLOAD);
  auto set = reinterpret_cast<decltype(roctxRegisterTracerCallback) *>(look_up(roctx, "roctxRegisterTracerCallback"));
  for (int i = 0; i < 60; i++) set(rival), roctxRangePushA("step"), mark("tick"), roctxRangePop();
  return rival_marks == marks;
}

int main(int argc, char **argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  // Before the runtime has started.
  roctxRegisterTracerCallback(rival);
  roctxRangePushA("whole");
  unsigned *sum = host_zeros(1);
  hipModule_t module;
  hipFunction_t kernel;
  CHECK(hipModuleLoadData(&module, code));
  CHECK(hipModuleGetFunction(&kernel, module, "first_kernel"));
  void *arguments[] = {&sum};
  auto launch = [&] { CHECK(hipModuleLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr)); };

  if (mode == "retake") return verdict(retake(dlsym));
  if (mode == "seize") return verdict(retake(reinterpret_cast<decltype(dlsym) *>(dlvsym(dlopen("libc.so.6", RTLD_LAZY), "dlsym", "GLIBC_2.2.5"))));
  if (mode == "serve") {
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
