// A stand-in for libcuda that runs kernels on the host. Each thread of a block is a coroutine, which
// runs until it meets a barrier or a shuffle. It refuses what a device would refuse.
#define DRIVER
#include "device.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {
constexpr int kSharedBytes = 227 * 1024, kStackBytes = 64 * 1024, kParameterBytes = 4096;
constexpr int kMostThreads = 1024, kMostSlices = 8;
struct Function { void (*run)(const void *, int); size_t parameter_bytes; int shared_bytes; };
struct Copy { char *to; const char *from; };
struct Barrier { int arrived = 0, round = 0; };

Machine state;
std::mutex lock;
const char *failure;
jmp_buf scheduler, beginnings[kMostSlices * kMostThreads], threads[kMostSlices * kMostThreads];  // swapcontext would make a system call
bool has_started[kMostSlices * kMostThreads], is_done[kMostSlices * kMostThreads], has_progress;
uint64_t offered[kMostSlices * kMostThreads];
std::vector<Copy> copies[kMostSlices * kMostThreads];
int current, thread_count;
std::map<std::pair<int, unsigned>, Barrier> barriers;
const Function *running;
void **parameters;
thread_local std::vector<uintptr_t> contexts;

void fail(const char *cause) { if (!failure) failure = cause; }
int refuse(const char *cause) { failure = cause; return 1; }

void yield() {
  if (!_setjmp(threads[current])) _longjmp(scheduler, 1);
}
void barrier(unsigned mask) {
  const bool is_warp = mask && mask != kCluster;
  if (is_warp && !(mask >> current % 32 & 1)) fail("a thread is missing from its own mask");
  Barrier &own = barriers[{is_warp ? current / 32 : mask ? 0 : current / kMostThreads, mask}];
  const int round = own.round, count = is_warp ? __builtin_popcount(mask) : thread_count * (mask ? state.slices : 1);
  has_progress = true;
  if (++own.arrived == count) own = {0, round + 1};
  while (own.round == round) yield();
}
void await_parity(const Mail *mail, unsigned parity) {
  has_progress = true;
  while (mail->parity == parity) yield();
}

uint64_t exchange(unsigned mask, uint64_t own, int lane) {
  if (!(mask >> lane & 1)) fail("a shuffle reads a thread outside its mask");
  offered[current] = own;
  barrier(mask);
  const uint64_t taken = offered[current / 32 * 32 + lane];
  barrier(mask);
  return taken;
}

// A copy to shared memory may land at any time until it is awaited. So it spoils its target at
// once, and lands last.
void start_copy(char *to, const char *from) {
  if (((uintptr_t)to | (uintptr_t)from) % 16) fail("a misaligned copy");
  memset(to, 0xff, 16);
  copies[current].push_back({to, from});
}
void await_copies() {
  for (const Copy &copy : copies[current]) memcpy(copy.to, copy.from, 16);
  copies[current].clear();
}

__attribute__((noinline)) void run_thread() {
  copies[current].clear();
  running->run(parameters[0], *(int *)parameters[1]);
  if (!copies[current].empty()) fail("a copy outlives its thread");
  is_done[current] = has_progress = true;
  _longjmp(scheduler, 1);
}

// Each thread keeps its stack from block to block, and waits here between them.
void await_blocks() {
  if (!_setjmp(beginnings[current])) _longjmp(scheduler, 1);
  run_thread();
}

void make_threads(int count) {
  static int made;
  for (current = made; current < count; made = ++current) {
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
    makecontext(&start, await_blocks, 0);
    if (!_setjmp(scheduler)) setcontext(&start);
  }
}

void resume() {
  if (!_setjmp(scheduler)) _longjmp(std::exchange(has_started[current], true) ? threads[current] : beginnings[current], 1);
}

// Runs a block until it ends or waits for another. Its static shared memory is then of no more use.
bool run_block(int slice) {
  // The order changes from round to round, so that a missing barrier shows.
  for (int round = state.block.x;; ++round) {
    has_progress = false;
    for (int i = 0; i < thread_count && !failure; ++i) {
      const unsigned own = round % 2 ? thread_count - 1 - i : i;
      state.thread = {own % state.block_size.x, own / state.block_size.x};
      if (!is_done[current = slice * kMostThreads + own]) resume();
    }
    if (!has_progress) return round > (int)state.block.x;
  }
}

void run_cluster(int first_block, int shared_bytes) {
  alignas(16) static char shared[kMostSlices][kSharedBytes + 4096], mailboxes[kMostSlices][512];
  const int slices = state.slices;
  make_threads(slices * kMostThreads);
  memset(state.mailboxes = mailboxes, 0xff, sizeof mailboxes);
  barriers.clear();
  for (int slice = 0; slice < slices; ++slice) memset(shared[slice], 0xff, shared_bytes + 4096);
  for (int i = 0; i < slices * kMostThreads; ++i) has_started[i] = false, is_done[i] = i % kMostThreads >= thread_count;
  for (bool goes_on = true; std::exchange(goes_on, false);) {
    for (int slice = 0; slice < slices; ++slice) {
      state.block.x = first_block + slice, state.shared = shared[slice];
      goes_on |= run_block(slice);
    }
  }
  if (std::count(is_done, is_done + slices * kMostThreads, false)) fail("deadlock: not all threads reach a barrier");
  for (int slice = 0; slice < slices; ++slice) {
    const char *const end = shared[slice] + shared_bytes;
    if (std::count(end, end + 4096, (char)0xff) < 4096) fail("a write beyond the shared memory");
  }
}
}  // namespace

extern "C" {
int launch_count, wait_count, context_id;
uintptr_t last_stream;

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char **text) { *text = failure; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int) { *value = attribute == 97 ? kSharedBytes : attribute == 16 || attribute == 120; return 0; }
int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) { *context = 100 + device; return 0; }
int cuCtxGetCurrent(uintptr_t *context) { *context = contexts.empty() ? 0 : contexts.back(); return 0; }
int cuCtxGetId(uintptr_t context, unsigned long long *id) { *id = context_id; return context ? 0 : refuse("no context"); }
int cuCtxGetDevice(int *device) { *device = 0; return contexts.empty() ? refuse("no context") : 0; }
int cuCtxPushCurrent_v2(uintptr_t context) { contexts.push_back(context); return 0; }
int cuCtxPopCurrent_v2(uintptr_t *context) { *context = contexts.back(); contexts.pop_back(); return 0; }
int cuStreamSynchronize(uintptr_t) { ++wait_count; return 0; }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t bytes) { ++wait_count; memcpy(to, (void *)from, bytes); return 0; }

// An image is its length, then a shared library.
int cuModuleLoadData(void **module, const char *image) {
  if (contexts.empty()) return refuse("no context");
  char path[] = "/tmp/lossc-emulated-XXXXXX";
  const int file = mkstemp(path);
  const bool is_written = write(file, image + 8, *(const uint64_t *)image) > 0;
  close(file);
  *module = is_written ? dlopen(path, RTLD_NOW) : nullptr;
  unlink(path);
  if (!*module) return refuse("invalid image");
  *(Machine **)dlsym(*module, "machine") = &state;
  return 0;
}
int cuModuleGetFunction(Function **function, void *module, const char *name) {
  void *run = dlsym(module, (std::string("run_") + name).c_str());
  if (!run) return refuse("no such kernel");
  *function = new Function{(void (*)(const void *, int))run, *(size_t *)dlsym(module, "parameter_bytes"), 48 * 1024};
  return 0;
}
int cuFuncSetAttribute(Function *function, int attribute, int value) {
  if (attribute != 8 || value > kSharedBytes) return refuse("invalid attribute");
  function->shared_bytes = value;
  return 0;
}

struct Attribute { int64_t id; unsigned slices; };
struct Configuration { unsigned blocks[3], threads[3], shared_bytes; uintptr_t stream; const Attribute *cluster; };
int cuLaunchKernelEx(const Configuration *own, Function *function, void **given, void **) {
  std::lock_guard<std::mutex> held(lock);
  const unsigned blocks = own->blocks[0], x = own->threads[0], y = own->threads[1], slices = own->cluster->slices;
  if (contexts.empty()) return refuse("no context");
  if (!blocks || !x || !y || x * y > kMostThreads) return refuse("invalid configuration");
  if (slices > kMostSlices || blocks % slices) return refuse("invalid cluster");
  if ((int)own->shared_bytes > function->shared_bytes) return refuse("too much shared memory");
  if (function->parameter_bytes > kParameterBytes) return refuse("the parameters are too large");
  ++launch_count;
  last_stream = own->stream, failure = nullptr, running = function, parameters = given, thread_count = x * y;
  state = {{}, {}, {x, y}, {blocks, 1}, nullptr, slices, nullptr, barrier, exchange, fail, start_copy, await_copies, await_parity};
  for (unsigned i = blocks / slices; i-- && !failure;) run_cluster(i * slices, own->shared_bytes);
  return failure != nullptr;
}
int cuLaunchKernel(Function *function, unsigned blocks, unsigned, unsigned, unsigned x, unsigned y, unsigned,
                   unsigned shared_bytes, uintptr_t stream, void **given, void **) {
  const Attribute alone = {4, 1};
  const Configuration own = {{blocks}, {x, y}, shared_bytes, stream, &alone};
  return cuLaunchKernelEx(&own, function, given, nullptr);
}
}
