// A program with many scenarios, of which its first argument picks one.
#pragma once
#include "workload.h"
#include <csignal>
#include <map>
#include <string>

[[noreturn]] inline void sleep_for_ever() {
  for (;;) pause();
}

inline int run_scenario(const std::map<std::string, void (*)()> &scenarios, int argc, char **argv) {
  auto scenario = scenarios.find(argc > 1 ? argv[1] : "");
  if (scenario == scenarios.end()) {
    fprintf(stderr, "%s: name one of", argv[0]);
    for (auto &known : scenarios) fprintf(stderr, " %s", known.first.c_str());
    fputc('\n', stderr);
    return 2;
  }
  scenario->second();
  return verdict(true);
}

// SIGUSR1 sets the word, which ends a gate kernel that was given it.
inline void release_on_signal(volatile unsigned *word) {
  static volatile unsigned *released;
  released = word;
  signal(SIGUSR1, [](int) { *released = 1; });
}
