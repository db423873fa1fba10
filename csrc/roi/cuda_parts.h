// How a block of a backward pass finds its work without atomics. A first launch notes the pixels
// that each part of a RoI touches; a block then picks out, in index order, those on its own pixels.
#pragma once

#include "roi/cuda_tiles.h"

namespace rcnn {

RCNN_HD int64_t map_index(int64_t image, int level) { return image * kMaxLevels + level; }

constexpr int kMostHits = 3 * kRoiThreads;  // listed at once; more than an image's 512 in training

// The arrays are padded to whole runs of kRoiThreads parts.
struct Parts {
  int64_t count;
  int64_t* maps;  // each one's map_index, or -1 if it touches nothing
  Rectangle* extents;
  Pack<int64_t, 2>* runs;  // the least and greatest of `maps` in each run

  RCNN_HD bool meets(int part, int64_t map, const Rectangle& pixels) const {
    const Rectangle extent = extents[part];
    return (maps[part] == map) & extent.meets(pixels);
  }
};

namespace {

template <class Planner>
__global__ void __launch_bounds__(kRoiThreads, 1)
    plan_parts(const __grid_constant__ Planner planner, Parts parts) {
  __shared__ int64_t least[kRoiThreads / kWarp], greatest[kRoiThreads / kWarp];
  const int64_t i = global_thread();
  int64_t map = -1;
  Rectangle extent{};
  if (i < parts.count) {
    const auto roi = planner.roi(i);
    if (roi.valid) extent = planner.place(i, roi);
    if (!extent.empty()) map = map_index(roi.image, roi.level);
  }
  parts.extents[i] = extent;
  parts.maps[i] = map;
  int64_t low = map < 0 ? INT64_MAX : map, high = map;
  for (int step = kWarp / 2; step > 0; step /= 2) {
    low = lesser<int64_t>(low, __shfl_xor_sync(kFullWarp, low, step));
    high = greater<int64_t>(high, __shfl_xor_sync(kFullWarp, high, step));
  }
  if (threadIdx.x % kWarp == 0)
    least[threadIdx.x / kWarp] = low, greatest[threadIdx.x / kWarp] = high;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kRoiThreads / kWarp; ++warp) {
    low = lesser(low, least[warp]), high = greater(high, greatest[warp]);
  }
  parts.runs[blockIdx.x] = {{low, high}};
}

// A Planner gives part i's `roi(i)` and, if that is valid, its extent as `place(i, roi)`.
template <class Planner>
Parts plan(int64_t count, const Planner& planner, Context& ctx) {
  const unsigned runs = blocks_for(count, kRoiThreads);
  const unsigned padded = blocks_for(int64_t{runs} * kRoiThreads, 1);  // so an index is an int
  const Parts parts{count, ctx.scratch<int64_t>(padded), ctx.scratch<Rectangle>(padded),
                    ctx.scratch<Pack<int64_t, 2>>(runs)};
  launch(ctx, plan_parts<Planner>, runs, kRoiThreads, 0, planner, parts);
  return parts;
}

// Steps through the runs that may hold parts on one map. A warp tests 32 runs at once, so that the
// other images of a batch cost it next to nothing.
class RunsOnMap {
 public:
  __device__ __forceinline__ RunsOnMap(const Parts& parts, int64_t map)
      : runs(parts.runs), count(ceil_div(parts.count, kRoiThreads)), map(map) {}

  // The first part of the next run, or -1. The whole warp calls it.
  __device__ __forceinline__ int next() {
    for (; !pending; tested += kWarp) {
      if (tested >= count) return -1;
      const int run = tested + threadIdx.x % kWarp;
      const Pack<int64_t, 2> maps = runs[lesser(run, count - 1)];
      pending = __ballot_sync(kFullWarp, run < count && maps.at[0] <= map && map <= maps.at[1]);
    }
    const int run = tested - kWarp + __ffs(pending) - 1;
    pending &= pending - 1;
    return run * kRoiThreads;
  }

 private:
  const Pack<int64_t, 2>* runs;
  int count;
  int64_t map;
  int tested = 0;
  unsigned pending = 0;  // of the last 32 that were tested
};

// Up to a batch of parts.
struct Hits {
  const int* parts;
  int size;

  RCNN_HD int64_t operator[](int i) const { return parts[i]; }
};

// The whole block calls `body(hits)`, each time after a barrier, for the parts that meet a patch of
// a map and are `wanted(part)`.
template <int Batch, class Wanted, class F>
__device__ __forceinline__ void for_each_batch(const Parts& parts, int64_t map,
                                               const Rectangle& patch, Wanted wanted, F body) {
  constexpr int kWarps = kRoiThreads / kWarp;
  __shared__ int warp_hits[kWarps], hits[kMostHits];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  RunsOnMap runs(parts, map);
  for (bool full = true; full;) {
    int count = 0;
    for (int first; count + kRoiThreads <= kMostHits && (first = runs.next()) >= 0;) {
      const int candidate = first + threadIdx.x;
      const bool hit = parts.meets(candidate, map, patch) && wanted(candidate);
      const unsigned ballot = __ballot_sync(kFullWarp, hit);
      if (lane == 0) warp_hits[warp] = __popc(ballot);
      const int found = __syncthreads_count(hit);
      int rank = count + __popc(ballot & ((1u << lane) - 1));
      if (hit) {
#pragma unroll
        for (int other = 0; other < kWarps - 1; ++other)
          rank += other < warp ? warp_hits[other] : 0;
        hits[rank] = candidate;
      }
      count += found;
      if (found) __syncthreads();
    }
#pragma unroll 1
    for (int batch = 0; batch < kMostHits && batch < count; batch += Batch) {
      if (batch > 0) __syncthreads();
      body(Hits{hits + batch, lesser(Batch, count - batch)});
    }
    full = count + kRoiThreads > kMostHits;
  }
}

}  // namespace
}  // namespace rcnn
