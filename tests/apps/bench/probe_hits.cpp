// Steps through launches an instruction at a time, and counts the uprobes that each meets, and those of them that the
// kernel cannot emulate. It begins when its input ends. It embeds hang_kernels.co.
#include "launcher.h"
#include <csignal>
#include <dlfcn.h>
#include <fcntl.h>
#include <x86intrin.h>

constexpr int warm_ups = 10, launches = 3, most_hits = 1000;
constexpr uint8_t breakpoint = 0xcc;
constexpr uint64_t trap_flag = 1 << 8;
static const uint8_t *hits[most_hits];
static volatile int hit_count, instructions;

static void on_step(int, siginfo_t *, void *context) {
  auto *next = reinterpret_cast<const uint8_t *>(static_cast<ucontext_t *>(context)->uc_mcontext.gregs[REG_RIP]);
  instructions++;
  if (*next == breakpoint && hit_count < most_hits) hits[hit_count++] = next;
}

// Linux emulates the push of a register, and a relative jump or call. The probe hides only the first byte.
static bool is_emulated(const uint8_t *probe) {
  Dl_info library;
  uint8_t first;
  CHECK(!dladdr(probe, &library));
  const int file = open(library.dli_fname, O_RDONLY);
  CHECK(pread(file, &first, 1, probe - static_cast<uint8_t *>(library.dli_fbase)) != 1);
  close(file);
  const bool is_push = (first == 0x41 ? probe[1] : first) >> 3 == 0x50 >> 3;
  const bool is_branch = first >> 4 == 0x7 || (first == 0x0f && probe[1] >> 4 == 0x8);
  return is_push || is_branch || first == 0xe8 || first == 0xe9 || first == 0xeb;
}

int main() {
  Launcher launcher;
  ready();
  while (getchar() != EOF) {}
  for (int launch = 0; launch < warm_ups; launch++) launcher.launch();
  struct sigaction action = {};
  action.sa_sigaction = on_step;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTRAP, &action, nullptr);
  __writeeflags(__readeflags() | trap_flag);
  for (int launch = 0; launch < launches; launch++) launcher.launch();
  __writeeflags(__readeflags() & ~trap_flag);
  CHECK(hipDeviceSynchronize());
  double stepped = 0;
  for (int hit = 0; hit < hit_count; hit++) stepped += !is_emulated(hits[hit]);
  printf("hits=%g stepped=%g\n", double(hit_count) / launches, stepped / launches);
  printf("instructions=%d launched=%d\n", instructions / launches, warm_ups + launches);
}
