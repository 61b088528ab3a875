// soak_job STEP...: does the steps in order, so that a campaign can write its own programs.
//   gpu=N, stream=N   picks where the next steps go
//   run=KERNEL        launches a kernel that ends at once
//   hang=KERNEL       launches one that runs until `release`
//   stray=KERNEL      launches one with an address at which nothing is mapped
//   copy, callback    queues a copy of 1 MiB to the host, or a host function that returns
//   follow=N          goes on in stream N, which first waits for this one
//   wait=HOW          waits for the stream: stream, device, event, sleep (on an event) or poll
//   waiter            starts a thread that waits for the stream
//   ready             prints READY, once the kernels of `hang` have begun
//   nap=MILLISECONDS, idle, stop, die
//   repeat            does the remaining steps for ever
// build: only 7.2
#include "hip_module.h"
#include "scenario.h"
#include <thread>
#include <vector>

EMBED(code, "job_kernels.co");

// The argument of every kernel.
struct Gate {
  volatile unsigned is_open, has_begun;
};

struct Device {
  hipModule_t module;
  std::map<int, hipStream_t> streams;
  Gate *open, *shut;
  void *device_buffer, *host_buffer;
};

constexpr size_t COPY_BYTES = 1 << 20;
static std::map<int, Device> devices;
static int gpu, stream_number;
static std::vector<Gate *> shut_gates;

static Device &device() {
  Device &device = devices[gpu];
  CHECK(hipSetDevice(gpu));
  if (!device.module) {
    device.module = load_module(code, code_end);
    CHECK(hipHostMalloc((void **)&device.open, 4096, hipHostMallocCoherent));
    device.open->is_open = 1;
    device.shut = device.open + 64;
  }
  return device;
}

static hipStream_t stream() {
  hipStream_t &stream = device().streams[stream_number];
  if (!stream) CHECK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  return stream;
}

static void launch(const std::string &kernel, Gate *gate) {
  hipFunction_t function;
  CHECK(hipModuleGetFunction(&function, device().module, kernel.c_str()));
  void *arguments[] = {&gate};
  CHECK(hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream(), arguments, nullptr));
}

static void hang(const std::string &kernel) {
  Gate *gate = device().shut;
  gate->is_open = 0;
  gate->has_begun = 0;
  shut_gates.push_back(gate);
  launch(kernel, gate);
}

static void release() {
  for (Gate *gate : shut_gates) gate->is_open = 1;
  shut_gates.clear();
}

static void copy() {
  Device &on = device();
  if (!on.device_buffer) {
    CHECK(hipMalloc(&on.device_buffer, COPY_BYTES));
    CHECK(hipHostMalloc(&on.host_buffer, COPY_BYTES, 0));
  }
  CHECK(hipMemcpyAsync(on.host_buffer, on.device_buffer, COPY_BYTES, hipMemcpyDeviceToHost, stream()));
}

static hipEvent_t record(unsigned flags) {
  hipStream_t recorded = stream();
  hipEvent_t event;
  CHECK(hipEventCreateWithFlags(&event, flags));
  CHECK(hipEventRecord(event, recorded));
  return event;
}

static void follow(int next) {
  hipEvent_t event = record(hipEventDisableTiming);
  stream_number = next;
  CHECK(hipStreamWaitEvent(stream(), event, 0));
  CHECK(hipEventDestroy(event));
}

static void wait_by(const std::string &how) {
  hipStream_t awaited = stream();
  if (how == "stream") {
    CHECK(hipStreamSynchronize(awaited));
  } else if (how == "device") {
    CHECK(hipDeviceSynchronize());
  } else if (how == "poll") {
    while (hipStreamQuery(awaited) == hipErrorNotReady) usleep(1000);
  } else {
    hipEvent_t event = record(how == "sleep" ? hipEventBlockingSync : hipEventDefault);
    CHECK(hipEventSynchronize(event));
    CHECK(hipEventDestroy(event));
  }
}

static void announce() {
  for (Gate *gate : shut_gates)
    while (!gate->has_begun) usleep(1000);
  ready();
}

static void perform(const std::string &step) {
  std::string name = step.substr(0, step.find('='));
  std::string value = step.substr(step.find('=') + 1);
  if (name == "gpu") gpu = std::stoi(value);
  else if (name == "stream") stream_number = std::stoi(value);
  else if (name == "run") launch(value, device().open);
  else if (name == "hang") hang(value);
  else if (name == "stray") launch(value, (Gate *)0x7000'0000'0000);
  else if (name == "release") release();
  else if (name == "copy") copy();
  else if (name == "callback") CHECK(hipStreamAddCallback(stream(), [](hipStream_t, hipError_t, void *) {}, nullptr, 0));
  else if (name == "follow") follow(std::stoi(value));
  else if (name == "wait") wait_by(value);
  else if (name == "waiter") std::thread(hipStreamSynchronize, stream()).detach();
  else if (name == "ready") announce();
  else if (name == "nap") usleep(1000 * std::stoi(value));
  else if (name == "idle") sleep_for_ever();
  else if (name == "stop") raise(SIGSTOP);
  else if (name == "die") raise(SIGKILL);
  else CHECK(fprintf(stderr, "there is no step called %s\n", name.c_str()));
}

int main(int argc, char **argv) {
  alarm(120);
  int repeated = 0;
  for (int at = 1; at < argc; at++) {
    if (!strcmp(argv[at], "repeat")) repeated = at;
    else perform(argv[at]);
    if (at == argc - 1 && repeated) at = repeated;
  }
  return verdict(true);
}
