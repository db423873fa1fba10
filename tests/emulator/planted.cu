// Unless a comment says otherwise, a corrected kernel reverses 64 integers with one block of 64.
#include "common/launch.h"
#include "common/matrix.h"
#include "planted.h"

namespace rcnn {
namespace {

constexpr int kCount = 64;

__device__ int mirrored() { return kCount - 1 - threadIdx.x; }

__global__ void nothing(Planted) {}

__global__ void read_before_syncthreads(Planted p) {
  __shared__ int values[kCount];
  values[threadIdx.x] = p.input[threadIdx.x];
  if (!p.faulty) __syncthreads();
  p.output[threadIdx.x] = values[mirrored()];
}

__global__ void overwrite_before_syncthreads(Planted p) {
  int* values = dynamic_shared<int>();
  values[threadIdx.x] = p.input[threadIdx.x];
  __syncthreads();
  p.output[threadIdx.x] = values[mirrored()];
  if (!p.faulty) __syncthreads();
  values[threadIdx.x] = 0;
}

// A byte for each lane, so that neighbours share a word without racing.
__global__ void read_before_syncwarp(Planted p) {
  __shared__ uint8_t values[kCount];
  values[threadIdx.x] = p.input[threadIdx.x ^ 32];
  if (!p.faulty) __syncwarp();
  p.output[threadIdx.x] = values[threadIdx.x ^ 31];
}

__global__ void syncwarp_of_half_a_warp(Planted p) {
  __shared__ int values[kCount];
  values[threadIdx.x] = p.input[threadIdx.x ^ (p.faulty ? 32 : 48)];
  __syncwarp(threadIdx.x & 16 ? 0xffff0000u : 0xffffu);
  p.output[threadIdx.x] = values[threadIdx.x ^ (p.faulty ? 31 : 15)];
}

__global__ void atomic_before_syncthreads(Planted p) {
  __shared__ int sums[kCount];
  sums[threadIdx.x] = 0;
  if (!p.faulty) __syncthreads();
  atomicAdd(&sums[mirrored()], p.input[threadIdx.x]);
  __syncthreads();
  p.output[threadIdx.x] = sums[threadIdx.x];
}

// Without ThreadSanitizer, only the order of the threads gives this away.
__global__ void global_read_before_syncthreads(Planted p) {
  p.output[threadIdx.x] = p.input[threadIdx.x];
  if (!p.faulty) __syncthreads();
  const int value = p.output[mirrored()];
  __syncthreads();
  p.output[threadIdx.x] = value;
}

// The next three give the right result here even when faulty. Two run as blocks of one thread.
__global__ void global_write_twice(Planted p) {
  p.output[mirrored()] = p.input[threadIdx.x];
  if (!p.faulty) __syncthreads();
  p.output[threadIdx.x] = p.input[mirrored()];
}

__global__ void blocks_write_one_place(Planted p) {
  p.output[blockIdx.x] = p.input[kCount - 1 - blockIdx.x];
  if (p.faulty) p.output[0] = p.input[kCount - 1];
}

__global__ void last_block_copies(Planted p, int* staged, int* arrived) {
  staged[blockIdx.x] = p.input[blockIdx.x];
  if (!p.faulty) __threadfence();
  if (atomicAdd(arrived, 1) < kCount - 1) return;
  __threadfence();
  for (int i = 0; i < kCount; ++i) p.output[i] = staged[kCount - 1 - i];
}

__global__ void write_past_output(Planted p) {
  p.output[threadIdx.x + p.faulty] = p.input[mirrored()];
}

__global__ void read_before_input(Planted p) {
  p.output[threadIdx.x] = p.input[mirrored() - p.faulty];
}

__global__ void write_to_input(Planted p) {
  (p.faulty ? const_cast<int*>(p.input) : p.output)[threadIdx.x] = p.input[mirrored()];
}

__device__ void reverse_through(int* values, const Planted& p) {
  values[threadIdx.x] = p.input[threadIdx.x];
  __syncthreads();
  p.output[threadIdx.x] = values[mirrored()];
}

__global__ void write_past_static_shared(Planted p) {
  __shared__ int values[kCount];
  reverse_through(values + p.faulty, p);
}

__global__ void write_past_dynamic_shared(Planted p) {
  reverse_through(dynamic_shared<int>() + p.faulty, p);
}

__global__ void write_past_local_array(Planted p) {
  int values[2];
  values[1 + p.faulty] = p.input[mirrored()];
  p.output[threadIdx.x] = values[1];
}

__global__ void misaligned_load(Planted p) {
  const int first = p.faulty ? 1 : mirrored() / 4 * 4;
  const auto pack = *reinterpret_cast<const Pack<int, 4>*>(p.input + first);
  p.output[threadIdx.x] = pack.at[mirrored() % 4];
}

__global__ void misaligned_store(Planted p) {
  if (threadIdx.x % 2 || (p.faulty && threadIdx.x)) return;
  *reinterpret_cast<int2*>(p.output + threadIdx.x + p.faulty) = {p.input[mirrored()],
                                                                 p.input[mirrored() - 1]};
}

__global__ void divergent_barrier(Planted p) {
  if (p.faulty && threadIdx.x < 32) {
    __syncthreads();
  }
  reverse_through(dynamic_shared<int>(), p);
}

__global__ void lane_skips_shuffle(Planted p) {
  int value = p.input[threadIdx.x ^ 32];
  if (!p.faulty || threadIdx.x != 5) value = __shfl_xor_sync(kFullWarp, value, 31);
  __syncthreads();
  p.output[threadIdx.x] = value;
}

__global__ void mask_without_caller(Planted p) {
  __syncwarp(kFullWarp >> p.faulty);
  p.output[threadIdx.x] = p.input[mirrored()];
}

__global__ void different_warp_ops(Planted p) {
  if (p.faulty && threadIdx.x == 5) __any_sync(kFullWarp, true);
  p.output[threadIdx.x] = __shfl_xor_sync(kFullWarp, p.input[threadIdx.x ^ 32], 31);
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads, 2) bounded(Planted) {}

__global__ void large_static_shared(Planted p) {
  __shared__ int values[10 << 10];
  reverse_through(values, p);
}

// Each block gives what it finds in static and dynamic shared memory, then overwrites it.
__global__ void read_fresh_shared(Planted p) {
  __shared__ int value;
  p.output[2 * blockIdx.x] = value;
  p.output[2 * blockIdx.x + 1] = *dynamic_shared<int>();
  value = *dynamic_shared<int>() = 0;
}

// Gives the threads in the order in which they ran, after a counter.
__global__ void record_order(Planted p) { p.output[1 + atomicAdd(p.output, 1)] = global_thread(); }

// Row r of the output is the r-th intrinsic's result. Threads whose input is negative return first.
__global__ void warp_intrinsics(Planted p) {
  const int value = p.input[threadIdx.x];
  if (value < 0) return;
  const int results[] = {__shfl_sync(kFullWarp, value, 3, 8),
                         __shfl_up_sync(kFullWarp, value, 2, 16),
                         __shfl_down_sync(kFullWarp, value, 2, 16),
                         __shfl_xor_sync(kFullWarp, value, 5),
                         static_cast<int>(__ballot_sync(kFullWarp, value % 2)),
                         static_cast<int>(__match_any_sync(kFullWarp, value % 3)),
                         __reduce_add_sync(kFullWarp, value),
                         __reduce_min_sync(kFullWarp, -value),
                         __all_sync(kFullWarp, value >= 0),
                         __syncthreads_count(value % 2)};
  for (size_t r = 0; r < std::size(results); ++r)
    p.output[r * blockDim.x + threadIdx.x] = results[r];
}

// Not through launch(), which spares its callers an empty grid.
template <void (*kKernel)(Planted)>
void start(const Planted& p, Context&) {
  if (p.allowed_shared_bytes) {
    cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         p.allowed_shared_bytes);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = {p.grid[0], p.grid[1], p.grid[2]};
  config.blockDim = {p.block[0], p.block[1], p.block[2]};
  config.dynamicSmemBytes = p.shared_bytes;
  cudaLaunchKernelEx(&config, kKernel, p);
}

__global__ void opted_in(Planted) {}

__global__ void reverse(const int* input, int* output) { output[threadIdx.x] = input[mirrored()]; }

void host_reads_device_memory(const Planted& p, Context& ctx) {
  const int first = p.faulty ? *p.input : read_back(ctx, p.input);
  if (first >= 0) launch(ctx, reverse, 1, kCount, 0, p.input, p.output);
}

void kernel_reads_host_memory(const Planted& p, Context& ctx) {
  const int on_host[kCount] = {};
  launch(ctx, reverse, 1, kCount, 0, p.faulty ? on_host : p.input, p.output);
}

void memset_past_output(const Planted& p, Context& ctx) {
  fill_bytes(ctx, p.output, p.count + p.faulty, 0);
  launch(ctx, reverse, 1, kCount, 0, p.input, p.output);
}

void hand_over_without_fence(const Planted& p, Context& ctx) {
  int* arrived = ctx.scratch<int>(1);
  fill_bytes(ctx, arrived, 1, 0);
  launch(ctx, last_block_copies, kCount, 1, 0, p, ctx.scratch<int>(kCount), arrived);
}

void read_fresh_scratch(const Planted& p, Context& ctx) {
  launch(ctx, reverse, 1, kCount, 0, ctx.scratch<int>(kCount), p.output);
}

void run_in_order(const Planted& p, Context& ctx) {
  fill_bytes(ctx, p.output, 1, 0);
  start<record_order>(p, ctx);
}

}  // namespace

void run(const Planted& p, Context& ctx) {
  const std::pair<std::string_view, void (*)(const Planted&, Context&)> kernels[] = {
      {"nothing", start<nothing>},
      {"read_before_syncthreads", start<read_before_syncthreads>},
      {"overwrite_before_syncthreads", start<overwrite_before_syncthreads>},
      {"read_before_syncwarp", start<read_before_syncwarp>},
      {"syncwarp_of_half_a_warp", start<syncwarp_of_half_a_warp>},
      {"atomic_before_syncthreads", start<atomic_before_syncthreads>},
      {"global_read_before_syncthreads", start<global_read_before_syncthreads>},
      {"global_write_twice", start<global_write_twice>},
      {"blocks_write_one_place", start<blocks_write_one_place>},
      {"hand_over_without_fence", hand_over_without_fence},
      {"write_past_output", start<write_past_output>},
      {"read_before_input", start<read_before_input>},
      {"write_to_input", start<write_to_input>},
      {"write_past_static_shared", start<write_past_static_shared>},
      {"write_past_dynamic_shared", start<write_past_dynamic_shared>},
      {"write_past_local_array", start<write_past_local_array>},
      {"misaligned_load", start<misaligned_load>},
      {"misaligned_store", start<misaligned_store>},
      {"divergent_barrier", start<divergent_barrier>},
      {"lane_skips_shuffle", start<lane_skips_shuffle>},
      {"mask_without_caller", start<mask_without_caller>},
      {"different_warp_ops", start<different_warp_ops>},
      {"large_static_shared", start<large_static_shared>},
      {"read_fresh_shared", start<read_fresh_shared>},
      {"warp_intrinsics", start<warp_intrinsics>},
      {"opted_in", start<opted_in>},
      {"bounded", start<bounded<96>>},
      {"host_reads_device_memory", host_reads_device_memory},
      {"kernel_reads_host_memory", kernel_reads_host_memory},
      {"memset_past_output", memset_past_output},
      {"read_fresh_scratch", read_fresh_scratch},
      {"run_in_order", run_in_order},
  };
  for (const auto& [name, body] : kernels) {
    if (name == p.kernel) return body(p, ctx);
  }
  fail("no planted kernel is called ", p.kernel);
}

}  // namespace rcnn
