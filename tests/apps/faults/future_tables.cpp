// A tool that makes the runtime's core table look like an unknown one: with FUTURE=version, of a later version, and
// otherwise too short. Load it with HSA_TOOLS_LIB.
// build: library
// build: only 7.2
// build: flags -DAMD_INTERNAL_BUILD
#include <cstdlib>
#include <cstring>
#include <hsa/hsa_api_trace.h>

extern "C" bool OnLoad(HsaApiTable *tables, uint64_t, uint64_t, const char *const *) {
  ApiTableVersion &version = tables->core_->version;
  if (!strcmp(getenv("FUTURE"), "version"))
    version.major_id = 99;
  else
    version.minor_id = sizeof version + 8 * 20;
  return true;
}
