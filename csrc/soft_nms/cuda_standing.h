// The order in which Soft-NMS selects boxes, and the warp reductions that find the best.
#pragma once

#include "common/launch.h"
#include "soft_nms/soft_nms.h"

namespace rcnn {
namespace {

// Not for NaN. Two negative floats must be equal, as `kGone` is to itself.
template <class T>
__device__ T warp_max(T value) {
  int step = kWarp / 2;
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    value = bit_cast<T>(__reduce_max_sync(kFullWarp, bit_cast<int>(value))), step = 0;
  }
#endif
  for (; step > 0; step /= 2) {
    value = greater(value, __shfl_xor_sync(kFullWarp, value, step));
  }
  return value;
}

// A box's place in the order of selection.
template <class T>
struct alignas(2 * sizeof(T)) Standing {
  T score;
  int index;

  __device__ bool beats(const Standing& other) const {
    return (score > other.score) | ((score == other.score) & (index < other.index));
  }

  __device__ Standing best_of_warp() const {
    const T best = warp_max(score);
    return {best, ~warp_max(score == best ? ~index : std::numeric_limits<int>::min())};
  }
};

// The best two of a thread's boxes. Its stand-in for no box has an index of its own, so that no two
// threads tie, and a negative one, so that it beats the boxes that are gone.
template <class T>
struct Leader {
  Standing<T> best{kGone<T>, ~static_cast<int>(threadIdx.x)}, runner_up = best;
  int slot = -1;  // of the best

  __device__ void add(Standing<T> box, int its_slot) {
    if (box.beats(best)) {
      runner_up = best, best = box, slot = its_slot;
    } else if (box.beats(runner_up)) {
      runner_up = box;
    }
  }

  // The best two of the whole warp's boxes, with this thread's stand-in where there is none.
  __device__ Leader of_warp() const {
    const Standing<T> first = best.best_of_warp();
    const bool wins = first.index == best.index;
    const Standing<T> next{wins ? runner_up.score : best.score,
                           wins ? runner_up.index : best.index};
    const Standing<T> second = next.best_of_warp();
    const int its_slot = warp_max(wins ? slot : -1);
    Leader all;
    if (first.score >= 0) all.best = first, all.slot = its_slot;
    if (second.score >= 0) all.runner_up = second;
    return all;
  }
};

}  // namespace
}  // namespace rcnn
