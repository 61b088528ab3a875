// A raw HSA program that closes the runtime and opens it again whenever the file `go` appears. In between it also
// opens and closes it a second time, as a library would. Prints READY for each opening.
#include "hsa_workload.h"

EMBED(code, "ring_kernels.co");

int main() {
  for (bool is_last = false; !is_last;) {
    Gpu gpu(code, code_end);
    hsa_signal_t done = new_signal(1);
    ready();
    for (unsigned launched = 1; unlink("go") && !(is_last = !access("stop", F_OK)); launched++, usleep(1000)) {
      hsa_signal_store_relaxed(done, 1);
      gpu.launch("ring_warmup", done);
      wait_for_zero(done);
      if (*gpu.counter != launched) return verdict(false);
      if (launched % 64 == 0) {
        CHECK(hsa_init());
        CHECK(hsa_shut_down());
      }
    }
    CHECK(hsa_signal_destroy(done));
    CHECK(hsa_queue_destroy(gpu.queue));
    CHECK(hsa_shut_down());
  }
  return verdict(true);
}
