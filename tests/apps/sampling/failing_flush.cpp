// Fails the first flush of PC samples after a stop, as a flush makes no ioctl that gpu-sim could refuse. Load it with
// LD_PRELOAD: the runtime calls these functions through no table that a tool can change.
// build: only 7.2
// build: library
#include <cstdint>
#include <cstring>
#include <dlfcn.h>

using Call = int (*)(uint64_t);
static Call real_stop, real_flush;
static int stops, flushes_since;

static int stop(uint64_t handle) {
  stops++;
  return real_stop(handle);
}

static int flush(uint64_t handle) { return stops && !flushes_since++ ? 0x1000 : real_flush(handle); }

extern "C" void *dlsym(void *library, const char *name) noexcept {
  auto real = (void *(*)(void *, const char *))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  if (!strcmp(name, "hsa_ven_amd_pcs_stop")) return real_stop = (Call)real(library, name), (void *)stop;
  if (!strcmp(name, "hsa_ven_amd_pcs_flush")) return real_flush = (Call)real(library, name), (void *)flush;
  return real(library, name);
}
