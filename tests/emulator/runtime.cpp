// The host side of CUDA, with an H100's limits. All work is done by the time a call returns.
#include "runtime.h"

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>
#include <vector>

#include "block.h"
#include "fault.h"
#include "memory.h"
#include "shared.h"

namespace emulator {
namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr int kMostStaleLoads = 5;

std::map<const void*, size_t> allowed_shared_bytes;

// For each address, what the next loads give in place of its latest value.
std::map<const volatile void*, std::deque<uint64_t>> stale_values;

std::string text(const dim3& size) {
  return std::to_string(size.x) + " x " + std::to_string(size.y) + " x " + std::to_string(size.z);
}

// What __launch_bounds__ allows, or 0 if the kernel has none.
int launch_bound(const void* function) {
#if defined(__x86_64__)
  constexpr uint8_t kNoOp = 0x90;
#else
  constexpr uint32_t kNoOp = 0xd503201f;  // Arm's; on any other processor no bound is found
#endif
  int count = 0;
  while (static_cast<decltype(kNoOp)*>(function)[-1 - count] == kNoOp) ++count;
  return count / kNoOpsPerThread;
}

}  // namespace

Counts counts;

void allow_dynamic_shared(const void* function, int bytes) {
  if (static_cast<size_t>(bytes) > kMaxSharedBytes) {
    fault(bytes, " bytes of shared memory are more than the card's ", kMaxSharedBytes);
  }
  allowed_shared_bytes[function] = bytes;
}

void launch(const Kernel& kernel, const dim3& grid, const dim3& block, size_t shared_bytes) {
  const double threads = 1.0 * block.x * block.y * block.z;
  if (threads < 1 || threads > kMaxThreads || block.z > 64) {
    fault("a block must have 1 to 1024 threads, at most 64 along z, got ", text(block));
  }
  if (!grid.x || !grid.y || !grid.z) fault("the grid is empty: ", text(grid));
  if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    fault("a grid must be at most 2147483647 x 65535 x 65535, got ", text(grid));
  }
  if (const int bound = launch_bound(kernel.function); bound && threads > bound) {
    fault("a block of ", threads, " threads is over the kernel's __launch_bounds__ of ", bound);
  }
  const auto opt_in = allowed_shared_bytes.find(kernel.function);
  const bool opted_in = opt_in != allowed_shared_bytes.end();
  if (opted_in && shared_bytes > opt_in->second) {
    fault(shared_bytes, " bytes of dynamic shared memory are over the opt-in of ", opt_in->second);
  }
  prepare_shared(shared_bytes, opted_in ? kMaxSharedBytes : kDefaultSharedBytes);
  set_arguments({kernel.closure, kernel.closure_bytes});
  ++counts.launches;
  stale_values.clear();
  run_grid(kernel, grid, block);
}

void delay_store(const volatile void* address, uint64_t replaced) {
  auto& values = stale_values[address];
  values.insert(values.end(), random_bits() % kMostStaleLoads, replaced);
}

uint64_t arrived_value(const volatile void* address, uint64_t latest) {
  const auto found = stale_values.find(address);
  if (found == stale_values.end() || found->second.empty()) return latest;
  const uint64_t value = found->second.front();
  found->second.pop_front();
  return value;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  static const std::map<cudaDeviceAttr, int> kH100 = {
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrComputeCapabilityMinor, 0},
      {cudaDevAttrL2CacheSize, 50 << 20},
      {cudaDevAttrMaxSharedMemoryPerBlock, kDefaultSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMaxSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
      {cudaDevAttrMaxThreadsPerBlock, kMaxThreads},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMultiProcessorCount, 132},
      {cudaDevAttrWarpSize, 32}};
  *value = kH100.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  *data = std::malloc(bytes);
  add_pinned_memory({*data, bytes});
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t) {
  check_device_range({data, bytes}, kWrite);
  std::fill_n(static_cast<char*>(data), bytes, byte);
  ++counts.memsets;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  if (kind != cudaMemcpyHostToDevice) check_device_range({from, bytes}, kRead);
  if (kind != cudaMemcpyDeviceToHost) check_device_range({to, bytes}, kWrite);
  std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  ++counts.syncs;
  return cudaSuccess;
}
