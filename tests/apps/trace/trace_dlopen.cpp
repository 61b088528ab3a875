// trace_dlopen [ROUNDS=1]: has no ROCm library of its own, and opens libtrace_plugin.so with RTLD_LOCAL.
#include "workload.h"
#include <dlfcn.h>
#include <libgen.h>

int main(int argc, char **argv) {
  if (dlsym(RTLD_DEFAULT, "hsa_init")) return verdict(false);
  void *plugin = dlopen("libtrace_plugin.so", RTLD_NOW | RTLD_LOCAL);
  if (!plugin) return puts(dlerror()), 2;
  auto run_modules = reinterpret_cast<bool (*)(const char *, int)>(dlsym(plugin, "run_modules"));
  return verdict(run_modules(dirname(argv[0]), int_arg(argc, argv, 1, 1)));
}
