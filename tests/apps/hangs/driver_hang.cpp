// driver_hang SCENARIO: hangs that the driver's own evidence tells of in a misleading way.
// build: only 7.2
#include "hsa_workload.h"
#include "scenario.h"
#include <fcntl.h>
#include <hsa/hsa_ext_amd.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <thread>

EMBED(code, "driver_kernels.co");

static hsa_signal_t launch_straggler(Gpu &gpu) {
  hsa_signal_t done = new_signal(1);
  uint64_t index = gpu.reserve(1);
  gpu.write_dispatch(index, "all_reduce", {}, 2);
  gpu.ring(index);
  gpu.launch("step", done);
  return done;
}

static void straggler() {
  Gpu gpu(code, code_end);
  hsa_signal_t done = launch_straggler(gpu);
  ready();
  wait_for_zero(done);
}

static void idle() {
  Gpu gpu(code, code_end);
  ready();
  sleep_for_ever();
}

// Takes steps from SIGUSR1 on. The runtime is started by a thread that is not the main one, and survives a fault unless
// FRAGILE is set.
static void steps_on_request() {
  std::thread([] {
    Gpu gpu(code, code_end);
    auto ignore = [](const hsa_amd_event_t *, void *) { return HSA_STATUS_SUCCESS; };
    if (!getenv("FRAGILE")) hsa_amd_register_system_event_handler(ignore, nullptr);
    static volatile unsigned requested;
    release_on_signal(&requested);
    ready();
    while (!requested) usleep(1000);
    for (;;) {
      hsa_signal_t done = new_signal(1);
      gpu.launch("step", done);
      wait_for_zero(done);
      CHECK(hsa_signal_destroy(done));
    }
  }).join();
}

// Pages that stand in for managed memory on a GPU: the page table has an entry for each that is not present, and
// any read brings the page into RAM.
static char *absent_pages(size_t bytes) {
  const uint64_t protect_unpopulated = 1 << 13;
  char *guarded = (char *)mmap(nullptr, bytes + 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *pages = guarded + 4096;
  CHECK(mprotect(pages, bytes, PROT_READ | PROT_WRITE));
  int faults = syscall(SYS_userfaultfd, O_CLOEXEC);
  uffdio_range range{(uint64_t)pages, bytes};
  uffdio_api api{UFFD_API, protect_unpopulated, 0};
  uffdio_register registration{range, UFFDIO_REGISTER_MODE_WP, 0};
  uffdio_writeprotect protection{range, UFFDIO_WRITEPROTECT_MODE_WP};
  bool failed = ioctl(faults, UFFDIO_API, &api) || ioctl(faults, UFFDIO_REGISTER, &registration) ||
                ioctl(faults, UFFDIO_WRITEPROTECT, &protection);
  printf("ABSENT %lu\n", failed ? 0 : (uint64_t)pages);
  return pages;
}

// The runtime's wait has a pointer to the first large page on its stack. The small mapping could hold a queue.
static void managed_memory() {
  Gpu gpu(code, code_end);
  char *large = absent_pages(1 << 20);
  absent_pages(4096);
  hsa_signal_t done = launch_straggler(gpu);
  ready();
  for (;;)
    hsa_signal_wait_scacquire(done, HSA_SIGNAL_CONDITION_EQ, (hsa_signal_value_t)large, UINT64_MAX, HSA_WAIT_STATE_BLOCKED);
}

int main(int argc, char **argv) {
  return run_scenario({{"straggler", straggler},
                       {"idle", idle},
                       {"steps_on_request", steps_on_request},
                       {"managed_memory", managed_memory}},
                      argc, argv);
}
