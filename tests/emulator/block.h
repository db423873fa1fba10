// Runs the threads of a grid.
#pragma once

#include <cuda_runtime.h>

namespace emulator {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
// An odd number of cache lines, so that the stacks' tops do not compete for one cache set.
constexpr size_t kStackBytes = (128 << 10) + 5 * 64;

extern char stacks[kMaxThreads + 1][kStackBytes];
extern int current;          // the running thread's index in its block, or -1 on the host
extern uint64_t clock_time;  // ticks at each block's start, __syncthreads and __syncwarp

// Restarts the random order of blocks, warps and lanes.
void seed_schedule(uint64_t seed);

// The next number of the schedule's random sequence.
uint32_t random_bits();

// Runs the blocks one after another, in random order.
void run_grid(const Kernel& kernel, const dim3& grid, const dim3& block);

// Whether barriers order what `thread` did at `time` before what the running thread does now.
bool happened_before(int thread, uint64_t time);

// Returns from run_grid, which then throws `message`.
[[noreturn]] void abandon_grid(const char* message);

}  // namespace emulator
