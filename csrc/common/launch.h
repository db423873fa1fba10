// The host side of every CUDA kernel. Launching through here, with no <<<>>> and no inline PTX,
// lets the tests' emulator compile the same files with the host compiler.
#pragma once

#include <cuda_runtime.h>

#include <exception>
#include <mutex>
#include <vector>

#include "common/check.h"
#include "common/context.h"
#include "common/lanes.h"

namespace rcnn {

constexpr int kWarp = 32;
constexpr unsigned kFullWarp = 0xffffffffu;
constexpr int64_t kMaxGridX = 0x7fffffff;
constexpr int64_t kMaxGridYZ = 65535;

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not inherit it
  fail("CUDA error: ", cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const Context& ctx) {
  return static_cast<cudaStream_t>(ctx.stream());
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// Blocks of `per_block` items that cover `count`.
inline unsigned blocks_for(int64_t count, int64_t per_block) {
  const int64_t blocks = ceil_div(count, per_block);
  check(blocks <= kMaxGridX, "the input is too large for one CUDA launch: ", blocks, " blocks");
  return static_cast<unsigned>(blocks);
}

// Runs `kernel` on torch's current stream. An empty grid does nothing. The kernel's static shared
// memory and `shared_bytes` must together fit in the 48 KB that every card gives a block.
template <class... Parameters, class... Arguments>
void launch(const Context& ctx, void (*kernel)(Parameters...), dim3 grid, dim3 block,
            size_t shared_bytes, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream_of(ctx);
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class T>
void fill_bytes(const Context& ctx, T* data, int64_t count, int byte) {
  if (count > 0) check_cuda(cudaMemsetAsync(data, byte, count * sizeof(T), stream_of(ctx)));
}

// A word of pinned host memory, which every card can write. Words are lent from a pool that grows
// only with the number of calls in progress at one time.
class PinnedWord {
 public:
  PinnedWord() {
    const std::lock_guard lock(pool().mutex);
    std::vector<int64_t*>& spare = pool().spare;
    if (spare.empty()) {
      void* page;
      check_cuda(cudaHostAlloc(&page, kPageBytes, cudaHostAllocPortable | cudaHostAllocMapped));
      for (int at = 0; at < kPageBytes; at += kLineBytes) {
        spare.push_back(reinterpret_cast<int64_t*>(static_cast<char*>(page) + at));
      }
    }
    word_ = spare.back();
    spare.pop_back();
  }

  // After an error the card may yet write to the word, so it is not lent again.
  ~PinnedWord() {
    if (std::uncaught_exceptions() > exceptions_) return;
    const std::lock_guard lock(pool().mutex);
    pool().spare.push_back(word_);
  }

  PinnedWord(const PinnedWord&) = delete;

  int64_t* get() const { return word_; }

 private:
  static constexpr int kPageBytes = 4096, kLineBytes = 64;  // threads do not share a cache line

  struct Pool {
    std::mutex mutex;
    std::vector<int64_t*> spare;
  };

  static Pool& pool() {
    static Pool& pool = *new Pool;  // never destroyed, since other threads may outlive statics
    return pool;
  }

  int64_t* word_;
  const int exceptions_ = std::uncaught_exceptions();
};

// The one host sync of an op whose output length depends on the data. A copy to pageable memory
// would go through a buffer of the driver's.
template <class T>
T read_back(const Context& ctx, const T* device_value) {
  static_assert(sizeof(T) <= sizeof(int64_t));
  const PinnedWord word;
  check_cuda(
      cudaMemcpyAsync(word.get(), device_value, sizeof(T), cudaMemcpyDeviceToHost, stream_of(ctx)));
  check_cuda(cudaStreamSynchronize(stream_of(ctx)));
  T value;
  memcpy(&value, word.get(), sizeof(T));
  return value;
}

// The block's dynamic shared memory, 16-byte aligned.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
#ifdef __CUDACC__
  extern __shared__ __align__(16) unsigned char shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
#else
  return static_cast<T*>(emulator::dynamic_shared());
#endif
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

}  // namespace rcnn
