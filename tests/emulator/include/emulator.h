// What the stand-ins for CUDA's headers call.
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3;

#pragma GCC visibility push(hidden)
namespace emulator {

constexpr size_t kSharedSlotBytes = 64 << 10;  // a __shared__ variable has at most 48 KB
constexpr int kNoOpsPerThread = 8;             // so that a stray no-op is not taken for a bound

constexpr int no_ops_for(int max_threads, int /*min_blocks*/ = 0) {
  return max_threads * kNoOpsPerThread;
}

// A kernel bound to its arguments.
struct Kernel {
  const void* function;
  void (*call)(const void* closure);
  const void* closure;
  size_t closure_bytes;
};

void launch(const Kernel& kernel, const dim3& grid, const dim3& block, size_t shared_bytes);
void allow_dynamic_shared(const void* function, int bytes);
void* dynamic_shared();

enum class WarpOp { sync, shuffle, ballot, match, add, min, max, bit_and, bit_or, bit_xor };

// Waits for the running lanes of `mask` and gives this lane's result. `source` is a shuffle's.
uint64_t warp_op(WarpOp op, unsigned mask, uint64_t value = 0, int source = 0);
int lane();

struct Votes {
  int yes, no;
};

// Waits for the block's running threads, which must all come from the same `line`.
Votes barrier(bool vote, int line);

// Checks the address, and at times lets other threads run first.
void before_atomic(const void* address, size_t bytes);
void yield();
void fence();

// For the rest of the launch, loads from `address` may first give `replaced` a few more times.
void delay_store(const volatile void* address, uint64_t replaced);
uint64_t arrived_value(const volatile void* address, uint64_t latest);

[[noreturn]] void trap();

}  // namespace emulator
#pragma GCC visibility pop
