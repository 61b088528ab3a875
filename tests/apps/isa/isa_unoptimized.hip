// Checks the results of unoptimized code, which is full of calls and keeps everything in private memory.
// build: flags -O0 -g0
#include "arithmetic.h"
#include "cooperation.h"

int main() {
  check_arithmetic();
  check_cooperation();
  return verdict(failures == 0);
}
