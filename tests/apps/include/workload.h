// Conventions shared by all workloads.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <unistd.h>

// Ends the program if a HIP or HSA call fails. Both report success as zero.
#define CHECK(call)                                                              \
  do {                                                                           \
    if (int status_ = (call)) {                                                  \
      fprintf(stderr, "%s:%d: %s: error %d\n", __FILE__, __LINE__, #call, status_); \
      _exit(2);                                                                  \
    }                                                                            \
  } while (0)

// Defines the bytes name[] .. name_end[] from a code object built from kernels/.
// Its gfx942 twin follows name_end: an 8-byte size, which is 0 if there is none, then the bytes.
#ifdef GFX942_TWINS
#define EMBED_GFX942(file) ".quad 2f - 1f\n1: .incbin \"" file ".gfx942\"\n2:\n"
#else
#define EMBED_GFX942(file) ".quad 0\n"
#endif
#define EMBED(name, file)                                                             \
  asm(".pushsection .rodata\n.balign 4096\n" #name ":\n.incbin \"" file "\"\n" #name \
      "_end:\n" EMBED_GFX942(file) ".popsection");                                    \
  extern "C" const char name[], name##_end[]

// Called just before a program hangs or idles. The alarm keeps it from lingering.
inline void ready() {
  alarm(120);
  printf("READY %d\n", getpid());
  fflush(stdout);
}

// Prints the result of a program's own check and gives its exit status.
inline int verdict(bool correct) {
  puts(correct ? "OK" : "WRONG");
  fflush(stdout);
  return !correct;
}

inline int int_arg(int argc, char **argv, int index, int fallback) {
  return index < argc ? atoi(argv[index]) : fallback;
}
