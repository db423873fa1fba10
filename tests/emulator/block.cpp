// Each thread of a block is a fiber that runs until it must wait. A random warp runs, its lanes in
// random order, until none of them can go on; so lanes and warps drift as far apart as their
// barriers allow, and a missing barrier shows.
#include "block.h"

#include <array>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "fault.h"
#include "fiber.h"
#include "memory.h"
#include "shared.h"
#include "tsan.h"

// What kernels know as constants.
uint3 thread_index asm("threadIdx"), block_index asm("blockIdx");
uint3 block_size asm("blockDim"), grid_size asm("gridDim");

namespace emulator {
namespace {

constexpr unsigned kAtomicsPerYield = 16;  // reorders atomics at a small share of the time

struct Thread {
  Fiber fiber;
  char* stack;  // null until it first runs
  uint3 index;
  WarpOp op;
  unsigned mask;
  int source;
  uint64_t value, result;
};

// Sets of lanes. One that is alive, not ready and not in a warp operation is at the barrier.
struct Warp {
  unsigned present, alive, ready, in_warp_op;
  uint64_t synced;  // when all its lanes last met
};

struct Barrier {
  int line;
  Votes votes;
};

Thread threads[kMaxThreads];
// When each thread last met each lane of its warp, in person or through others.
std::array<uint64_t, kLanes> lanes_synced[kMaxThreads];
Warp warps[kMaxThreads / kLanes];
unsigned ready_warps;
int warp_count, alive_threads;
uint64_t block_synced;  // when the block last met
Barrier filling, passed;
std::vector<char*> free_stacks;  // last in, first out: kernels without barriers stay in the cache
char* spare_stack;
const Kernel* running;
Fiber host;
const char* failure;
uint64_t random_state;

int own_warp() { return static_cast<unsigned>(current) / kLanes; }

int random_member(unsigned set) {
  const int start = random_bits() >> 27;
  return (start + __builtin_ctz(std::rotr(set, start))) & (kLanes - 1);
}

template <class F>
void for_each_lane(unsigned set, F body) {
  for (; set; set &= set - 1) body(std::countr_zero(set));
}

std::ostream& operator<<(std::ostream& out, uint3 index) {
  return out << '(' << index.x << ", " << index.y << ", " << index.z << ')';
}

struct Mask {
  unsigned bits;
};

std::ostream& operator<<(std::ostream& out, Mask mask) {
  return out << "0x" << std::hex << mask.bits << std::dec;
}

void make_ready(int warp, unsigned lanes) {
  warps[warp].ready |= lanes;
  if (lanes) ready_warps |= 1u << warp;
}

[[noreturn]] void fault_deadlock() {
  int w = 0;
  while (!warps[w].in_warp_op) ++w;
  const int lane = std::countr_zero(warps[w].in_warp_op);
  fault("deadlock: lane ", lane, " of warp ", w, " waits in a *_sync call with mask ",
        Mask{threads[w * kLanes + lane].mask},
        ", but a lane that it names waits at a barrier or with another mask");
}

void thread_main();

// Leaves `from` for a ready thread, of `warp` if it has one.
void run_next(Fiber& from, int warp) {
  if (!ready_warps) fault_deadlock();
  if (!warps[warp].ready) warp = random_member(ready_warps);
  const int lane = random_member(warps[warp].ready);
  if (!(warps[warp].ready &= ~(1u << lane))) ready_warps &= ~(1u << warp);
  current = warp * kLanes + lane;
  Thread& next = threads[current];
  thread_index = next.index;
  if (!next.stack) {
    next.stack = free_stacks.back();
    free_stacks.pop_back();
    next.fiber.start(thread_main, next.stack, kStackBytes);
  }
  if (&next.fiber != &from) from.switch_to(next.fiber);
}

void suspend() { run_next(threads[current].fiber, own_warp()); }

void release_barrier_if_full() {
  if (filling.votes.yes + filling.votes.no < alive_threads) return;
  passed = std::exchange(filling, {});
  if (tsan::active) tsan::sync_block();
  block_synced = ++clock_time;
  for (int w = 0; w < warp_count; ++w) make_ready(w, warps[w].alive);
}

uint64_t combine(WarpOp op, uint64_t a, uint64_t b) {
  if (op == WarpOp::min) return std::min<int64_t>(a, b);
  if (op == WarpOp::max) return std::max<int64_t>(a, b);
  if (op == WarpOp::bit_and) return a & b;
  if (op == WarpOp::bit_or) return a | b;
  return op == WarpOp::bit_xor ? a ^ b : a + b;
}

void compute_results(WarpOp op, Thread* lanes, unsigned group) {
  if (op == WarpOp::shuffle) {
    for_each_lane(group, [&](int l) {
      lanes[l].result = group >> lanes[l].source & 1 ? lanes[lanes[l].source].value : kPoison;
    });
  } else if (op == WarpOp::match) {
    for_each_lane(group, [&](int l) {
      lanes[l].result = 0;
      for_each_lane(group, [&](int other) {
        lanes[l].result |= uint64_t{lanes[other].value == lanes[l].value} << other;
      });
    });
  } else {
    const auto share = [&](int l) { return lanes[l].value << (op == WarpOp::ballot ? l : 0); };
    uint64_t total = share(std::countr_zero(group));
    for_each_lane(group & (group - 1), [&](int l) { total = combine(op, total, share(l)); });
    for_each_lane(group, [&](int l) { lanes[l].result = total; });
  }
}

// Of the warp operations, only __syncwarp orders memory.
void order_memory(int w, unsigned group) {
  ++clock_time;
  if (tsan::active) tsan::sync_lanes(w, group);
  if (group == warps[w].alive) return void(warps[w].synced = clock_time);
  auto* lanes = lanes_synced + w * kLanes;
  std::array<uint64_t, kLanes> synced{};
  for_each_lane(group, [&](int l) {
    for (int i = 0; i < kLanes; ++i) synced[i] = std::max(synced[i], lanes[l][i]);
    synced[l] = clock_time;
  });
  for_each_lane(group, [&](int l) { lanes[l] = synced; });
}

// Completes the operation that `lane` waits in, if every live lane of its mask has joined.
void release_warp_op_if_full(int w, int lane) {
  Thread* lanes = threads + w * kLanes;
  const unsigned mask = lanes[lane].mask, group = mask & warps[w].alive;
  if (group & ~warps[w].in_warp_op) return;
  const WarpOp op = lanes[lane].op;
  bool same_mask = true, same_op = true;
  for_each_lane(group, [&](int l) {
    same_mask &= lanes[l].mask == mask;
    same_op &= lanes[l].op == op;
  });
  if (!same_mask) return;
  if (!same_op) fault("the lanes of mask ", Mask{mask}, " are in different *_sync calls");
  op == WarpOp::sync ? order_memory(w, group) : compute_results(op, lanes, group);
  warps[w].in_warp_op &= ~group;
  make_ready(w, group);
}

// As on a card, barriers and warp operations do not wait for a thread that has returned.
void thread_main() {
  running->call(running->closure);
  Thread& self = threads[current];
  const int w = own_warp();
  warps[w].alive &= ~(1u << lane());
  if (--alive_threads == 0) self.fiber.switch_to(host);
  for_each_lane(warps[w].in_warp_op, [&](int l) { release_warp_op_if_full(w, l); });
  release_barrier_if_full();
  // Not free at once: the next thread may be set up while this one still runs on it.
  free_stacks.push_back(std::exchange(spare_stack, self.stack));
  suspend();
}

void run_block(int thread_count) {
  warp_count = (thread_count + kLanes - 1) / kLanes;
  alive_threads = thread_count;
  ready_warps = 0;
  filling = {};
  free_stacks.clear();
  for (int t = 0; t < thread_count; ++t) {
    threads[t].stack = nullptr;
    free_stacks.push_back(stacks[thread_count - t]);
  }
  spare_stack = stacks[0];
  for (int w = 0; w < warp_count; ++w) {
    const unsigned present = ~0u >> std::max(0, (w + 1) * kLanes - thread_count);
    warps[w] = {present, present, 0, 0, 0};
    make_ready(w, present);
  }
  block_synced = ++clock_time;
  poison_shared();
  if (tsan::active) tsan::begin_block(thread_count);
  run_next(host, random_member(ready_warps));
  current = -1;
}

uint3 unflatten(uint64_t i, const dim3& size) {
  return make_uint3(i % size.x, i / size.x % size.y, i / size.x / size.y);
}

}  // namespace

alignas(64) char stacks[kMaxThreads + 1][kStackBytes];
int current = -1;
uint64_t clock_time;

uint32_t random_bits() {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return random_state >> 32;
}

void seed_schedule(uint64_t seed) { random_state = seed * 0x9e3779b97f4a7c15u; }

void run_grid(const Kernel& kernel, const dim3& grid, const dim3& block) {
  running = &kernel;
  grid_size = {grid.x, grid.y, grid.z};
  block_size = {block.x, block.y, block.z};
  const int thread_count = block.x * block.y * block.z;
  for (int t = 0; t < thread_count; ++t) threads[t].index = unflatten(t, block);
  // Any stride with no factor in common with the count visits each block once.
  const uint64_t count = uint64_t{grid.x} * grid.y * grid.z;
  uint64_t next = random_bits() % count, stride = random_bits() % count;
  while (std::gcd(stride, count) != 1) ++stride;
  for (uint64_t done = 0; done < count && !failure; ++done, next = (next + stride) % count) {
    block_index = unflatten(next, grid);
    run_block(thread_count);
  }
  if (tsan::active) tsan::end_grid();
  if (!failure) return;
  std::ostringstream message;
  message << std::exchange(failure, nullptr) << "\n  in thread " << thread_index << " of block "
          << block_index;
  throw std::runtime_error(message.str());
}

bool happened_before(int thread, uint64_t time) {
  if (time < block_synced || thread == current) return true;
  return thread / kLanes == own_warp() &&
         (time < warps[thread / kLanes].synced || time < lanes_synced[current][thread % kLanes]);
}

void abandon_grid(const char* message) {
  failure = message;
  threads[std::exchange(current, -1)].fiber.switch_to(host);
  __builtin_unreachable();
}

int lane() { return current & (kLanes - 1); }

uint64_t warp_op(WarpOp op, unsigned mask, uint64_t value, int source) {
  Thread& self = threads[current];
  Warp& warp = warps[own_warp()];
  if (!(mask >> lane() & 1)) fault("the mask ", Mask{mask}, " leaves out the calling lane");
  if (mask & ~warp.present) {
    fault("the mask ", Mask{mask}, " names an absent lane: this warp has ", Mask{warp.present});
  }
  self.op = op;
  self.mask = mask;
  self.value = value;
  self.source = source;
  warp.in_warp_op |= 1u << lane();
  release_warp_op_if_full(own_warp(), lane());
  suspend();
  return self.result;
}

Votes barrier(bool vote, int line) {
  if (filling.line && filling.line != line) {
    fault("divergent barrier: threads wait at lines ", filling.line, " and ", line);
  }
  filling.line = line;
  ++(vote ? filling.votes.yes : filling.votes.no);
  release_barrier_if_full();
  suspend();
  return passed.votes;
}

void yield() {
  make_ready(own_warp(), 1u << lane());
  run_next(threads[current].fiber, random_member(ready_warps));
}

void before_atomic(const void* address, size_t bytes) {
  if (random_bits() % kAtomicsPerYield == 0) yield();
  constexpr Access kAtomic{.writes = true, .may_race = true};
  check_access({address, bytes}, kAtomic);
  if (tsan::active) tsan::access({address, bytes}, kAtomic, __builtin_return_address(0));
}

void fence() {
  if (tsan::active) tsan::fence();
  yield();
}

void trap() { fault("the kernel trapped"); }

}  // namespace emulator
