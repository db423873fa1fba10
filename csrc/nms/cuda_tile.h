// The inner step of NMS on CUDA: each lane compares one box, its column, with a tile of 32 rows in
// shared memory. Rows that are already suppressed cost nothing, and four comparisons rule out
// nearly every other pair.
#pragma once

#include "nms/cuda_rank.h"
#include "nms/overlap.h"

namespace rcnn {
namespace {

constexpr int kUnrolledRows = 4;         // with more, ptxas spills registers
constexpr int kRowsWorthUnrolling = 18;  // fewer cost less in a loop over their bits

// Rounding is monotonic, so features that are within their limits still are in float32.
using Place = Pack<float, kPlaceFeatures>;

template <class T>
__device__ Place to_place(const Features<T>& f) {
  return {{float(f.at[0]), float(f.at[1]), float(f.at[2]), float(f.at[3])}};
}

// An entry of a Ranking: a rank, or N plus a place in the kept list.
template <class Overlap>
struct Entry {
  typename Ranking<Overlap>::Shape shape;
  int64_t label;

  __device__ Entry(const Ranking<Overlap>& ranking, int at)
      : shape(ranking.shapes[at]), label(ranking.classes ? ranking.classes[at] : 0) {}

  __device__ Place place() const { return to_place(Overlap::features(shape.at[0])); }
};

template <class Overlap>
struct Rows {
  Place limits[kWarp];
  typename Ranking<Overlap>::Shape shapes[kWarp];
  int64_t labels[kWarp];

  __device__ void set(const Overlap& overlap, int row, const Entry<Overlap>& box) {
    limits[row] = to_place(overlap.limits(box.shape.at[0]));
    shapes[row] = box.shape;
    labels[row] = box.label;
  }

  // Those rows of `open` that overlap the column too much. Within a warp `open` should be the same;
  // `wanted` narrows it for a lane.
  __device__ __forceinline__ unsigned hit_by(const Overlap& overlap, const Entry<Overlap>& column,
                                             unsigned open, unsigned wanted) const {
    const Place place = column.place();
    unsigned near = 0, hits = 0;
    const auto is_near = [&](int row) {
      const Place own = limits[row];
      return within<kPlaceFeatures>(place, own);
    };
    if (__popc(open) >= kRowsWorthUnrolling) {
#pragma unroll 1
      for (int first = kWarp - kUnrolledRows; first >= 0; first -= kUnrolledRows) {
        near <<= kUnrolledRows;
#pragma unroll
        for (int i = 0; i < kUnrolledRows; ++i) {
          if (is_near(first + i)) near |= 1u << i;
        }
      }
    } else {
      for (unsigned left = open; left;) {
        const int row = 31 - __clz(left);
        left ^= 1u << row;
        if (is_near(row)) near |= 1u << row;
      }
    }
    for (near &= open & wanted; near;) {
      const int row = 31 - __clz(near);
      near ^= 1u << row;
      if (labels[row] != column.label) continue;
      const auto own = shapes[row];
      if (overlap.exceeded(own.at[0], column.shape.at[0])) hits |= 1u << row;
    }
    return hits;
  }
};

}  // namespace
}  // namespace rcnn
