// With LD_PRELOAD, this empties HSA_TOOLS_LIB after the process has started, as some releases of PyTorch do.
// build: library
// build: only 7.2
#include <cstdlib>

static const int emptied = setenv("HSA_TOOLS_LIB", "", 1);
