// hip_waits SCENARIO [NAME=VALUE...]: programs that wait for a lock, an event, a value, the host or a completion.
// Each is healthy unless it is given a fault. The headers describe the scenarios, which all take:
//   ranks=N     the processes that wait, each of which prints READY
//   gpus=N      the GPUs that they are spread over
//   streams=N   the streams that each has used before
// The process that is at fault prints CULPRIT and its pid.
#include "completions.h"
#include "events.h"
#include "hostcalls.h"
#include "locks.h"
#include "values.h"

EMBED(code, "wait_kernels.co");

int main(int argc, char **argv) {
  const std::map<std::string, void (*)()> scenarios = {
      {"lock", lock_scenario}, {"event", event_scenario},         {"value", value_scenario},
      {"poll", poll_scenario}, {"busy_poll", busy_poll_scenario}, {"busy_spin", busy_spin_scenario},
      {"idle", idle_scenario}, {"printf", printf_scenario}};
  for (int i = 2; i < argc; i++) {
    char *equals = strchr(argv[i], '=');
    CHECK(!equals);
    arguments[std::string(argv[i], equals)] = equals + 1;
  }
  CHECK(argc < 2 || !scenarios.count(argv[1]));
  scenarios.at(argv[1])();
  return verdict(true);
}
