// Just enough of CUDA C++ to compile lossc's kernels for the host. See driver.cpp.
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

constexpr unsigned kCluster = 5;  // in place of a mask, since no team has this one
struct Dim { unsigned x, y; };
struct Mail { int16_t bytes; bool is_expected, parity; };  // an mbarrier for one thread
struct Machine {
  Dim thread, block, block_size, grid_size;
  char *shared;
  unsigned slices;  // blocks in a cluster
  char (*mailboxes)[512];
  void (*barrier)(unsigned warp_mask);  // 0 for the whole block
  uint64_t (*exchange)(unsigned warp_mask, uint64_t own, int source_lane);
  void (*fail)(const char *);
  void (*start_copy)(char *to, const char *from), (*await_copies)();
  void (*await_parity)(const Mail *, unsigned parity);
};

#ifndef DRIVER
extern "C" { Machine *machine; }
#define threadIdx (machine->thread)
#define blockIdx (machine->block)
#define blockDim (machine->block_size)
#define gridDim (machine->grid_size)
#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __builtin_assume(holds) ((holds) ? void() : machine->fail("a false assumption"))

// A misaligned vector access is a fault on the device.
template <int N> struct __attribute__((aligned(4 * N), may_alias)) Words {
  uint32_t word[N];
  void operator=(const Words &other) {
    if (((uintptr_t)this | (uintptr_t)&other) % (4 * N)) machine->fail("misaligned vector access");
    memcpy(word, other.word, 4 * N);
  }
};
typedef Words<2> uint2;
typedef Words<4> uint4;
template <class T> static void __stcs(T *to, const T &value) { *to = value; }
static inline char *lc_shared() { return machine->shared; }

static inline void __syncthreads() { machine->barrier(0); }
static inline void __syncwarp(unsigned mask) { machine->barrier(mask); }
static inline int own_lane() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }
template <class T> static T from_lane(unsigned mask, T value, int lane) {
  uint64_t word = 0;
  memcpy(&word, &value, sizeof value);
  word = machine->exchange(mask, word, lane);
  memcpy(&value, &word, sizeof value);
  return value;
}
template <class T> static T __shfl_xor_sync(unsigned mask, T value, int step) {
  return from_lane(mask, value, own_lane() ^ step);
}
template <class T> static T __shfl_sync(unsigned mask, T value, int source, int width) {
  if (width > 32) machine->fail("a shuffle wider than a warp");
  return from_lane(mask, value, own_lane() / width * width + source % width);
}
template <class T> static T __shfl_up_sync(unsigned mask, T value, int step, int width) {
  const int own = own_lane() % width;
  return __shfl_sync(mask, value, own - step >= 0 ? own - step : own, width);
}
template <class T> static T __shfl_down_sync(unsigned mask, T value, int step, int width) {
  const int own = own_lane() % width;
  return __shfl_sync(mask, value, own + step < width ? own + step : own, width);
}
static inline bool __all_sync(unsigned mask, bool holds) {
  for (int step = 16; step; step /= 2) holds &= __shfl_xor_sync(mask, holds, step);
  return holds;
}
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static inline int __ffs(unsigned word) { return __builtin_ffs(word); }

static inline unsigned lc_slices() { return machine->slices; }
static inline unsigned lc_slice() { return blockIdx.x % machine->slices; }
static inline struct lc_mailbox *lc_own_mailbox() { return (lc_mailbox *)machine->mailboxes[lc_slice()]; }
static inline void lc_set_up(uint64_t *barrier) { *barrier = 0; }
static inline void lc_cluster_barrier() { machine->barrier(kCluster); }
static inline void settle(Mail *mail, int bytes, bool is_expected) {
  if (is_expected && mail->is_expected) machine->fail("a mailbox is expected twice");
  mail->bytes += bytes, mail->is_expected |= is_expected;
  if (mail->is_expected && !mail->bytes) *mail = {0, false, !mail->parity};
}
static inline void lc_send(unsigned slice, int64_t *cell, int64_t word, uint64_t *barrier) {
  const ptrdiff_t away = machine->mailboxes[slice] - machine->mailboxes[lc_slice()];
  *(int64_t *)((char *)cell + away) = word;
  settle((Mail *)((char *)barrier + away), -8, false);
}
static inline void lc_expect(uint64_t *barrier, int bytes) { settle((Mail *)barrier, bytes, true); }
static inline void lc_await_mail(uint64_t *barrier, unsigned parity) { machine->await_parity((Mail *)barrier, parity); }

template <class T> static T atomicAdd(T *cell, T value) { T old = *cell; *cell += value; return old; }
template <class T> static T atomicCAS(T *cell, T expected, T wanted) {
  T old = *cell;
  if (old == expected) *cell = wanted;
  return old;
}
#endif
