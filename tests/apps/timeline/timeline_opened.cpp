// timeline_opened HIP [late]: opens that library and roctx itself, and calls each at once. With `late`, roctx comes
// after the runtime has started.
#include "workload.h"
#include <dlfcn.h>

template <class... Arguments> static int call(void *library, const char *name, Arguments... arguments) {
  return library ? reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) : 0;
}

int main(int argc, char **argv) {
  void *hip = dlopen(argv[1], RTLD_NOW), *memory = nullptr;
  if (argc > 2) call(hip, "hipInit", 0);
  void *roctx = dlopen("libroctx64.so.4", RTLD_NOW);
  call(roctx, "roctxRangePushA", "at once");
  call(hip, "hipMalloc", &memory, size_t(4096));
  call(hip, "hipFree", memory);
  call(roctx, "roctxRangePop");
  // The answers still depend on who asks, and a failure still has its reason.
  dlerror();
  bool is_next = dlsym(RTLD_NEXT, "dlsym") == reinterpret_cast<void *>(dlsym);
  bool is_refused = !dlerror() && !dlsym(hip, "hipNoSuchFunction") && dlerror();
  return verdict(memory && is_next && is_refused);
}
