// Checks the results of the instructions that an optimizing compiler picks.
// build: flags -O3 -g0
#include "arithmetic.h"
#include "cooperation.h"

int main() {
  check_arithmetic();
  check_cooperation();
  return verdict(failures == 0);
}
