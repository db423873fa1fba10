// Spares a very large image the comparison of every box with every kept one. Before each window of
// boxes, both those and the kept ones are sorted along a Z curve, which makes tiles compact. A warp
// then skips the tiles that none of its rows can reach, and marks the rows that are suppressed. Any
// order gives the right answer, and at worst no tile is skipped. Bound by the sort.
#pragma once

#include "nms/cuda_tile.h"

namespace rcnn {
namespace {

constexpr int kScreenThreads = 256;
constexpr int kScreenGroups = 4;  // warps that share the tiles of 32 rows, to fill a large card
constexpr int kPlaceBits = 20;    // of a float: 2,048 cells for each power of two

// The ranks [first, end) of a single image. As an Order, it sorts the kept boxes and then its own.
template <class Overlap>
struct Window {
  Ranking<Overlap> ranking;
  int first, end;
  int* entries;  // of the ranking, once sorted
  Place* least;  // of each feature, over each 32 kept entries

  RCNN_HD int most_kept() const { return lesser(first, ranking.cap); }

  __device__ int rows() const {
    return ranking.state->tickets < kCapReached ? lesser(end, ranking.state->ranked) - first : 0;
  }

  __device__ int kept() const {
    return rows() > 0 ? ranking.tiles[first / kWarp - 1].kept_so_far : 0;
  }

  __device__ int entry_of(int item) const {
    return item < most_kept() ? ranking.count + item : first + (item - most_kept());
  }

  __device__ void prepare(int, int thread, int) const {
    if (thread == 0) ranking.state->screened = kept();
  }

  __device__ bool key(int, int item, int64_t& key) const {
    const bool is_row = item >= most_kept();
    if (is_row ? item - most_kept() >= rows() : item >= kept()) return false;
    const Place place = Entry(ranking, entry_of(item)).place();
    const unsigned x = sort_key(place.at[0]), y = sort_key(place.at[1]);
    key = is_row;
    for (int bit = 31; bit > 31 - kPlaceBits; --bit) {
      key = key << 2 | (x >> bit & 1) << 1 | (y >> bit & 1);
    }
    return true;
  }

  __device__ void put(int, int place, int item) const { entries[place] = entry_of(item); }
  __device__ void set_length(int, int) const {}
};

// The least of each feature over the warp, or with `sign` -1 the greatest. NaN is left out.
__device__ Place extremes(Place place, float sign) {
#pragma unroll
  for (float& value : place.at) {
    value = lesser(sign * value, INFINITY);
    for (int step = kWarp / 2; step > 0; step /= 2) {
      value = lesser(value, __shfl_xor_sync(kFullWarp, value, step));
    }
    value *= sign;
  }
  return place;
}

template <class Overlap>
__global__ void __launch_bounds__(kScreenThreads, 1) bound_tiles(Window<Overlap> window) {
  const int i = static_cast<int>(global_thread()), kept = window.kept();
  if (i / kWarp * kWarp >= kept) return;
  const Place place = Entry(window.ranking, window.entries[lesser(i, kept - 1)]).place();
  const Place least = extremes(place, 1);
  if (i % kWarp == 0) window.least[i / kWarp] = least;
}

template <class Overlap>
__global__ void __launch_bounds__(kScreenThreads, 1) screen_rows(Window<Overlap> window) {
  __shared__ Rows<Overlap> of_warps[kScreenThreads / kWarp];
  Rows<Overlap>& rows = of_warps[threadIdx.x / kWarp];
  const Ranking<Overlap>& ranking = window.ranking;
  const int i = static_cast<int>(global_thread()), lane = threadIdx.x % kWarp;
  const int count = window.rows(), kept = window.kept(), tiles = ceil_div(kept, kWarp);
  if (i - lane >= count) return;
  const int rank = window.entries[kept + lesser(i, count - 1)];
  rows.set(ranking.overlap, lane, Entry(ranking, rank));
  __syncwarp();
  const Place most = extremes(rows.limits[lane], -1);
  unsigned open = low_bits(count - (i - lane));
  for (int first = blockIdx.y * kWarp; first < tiles && open; first += kScreenGroups * kWarp) {
    const Place bounds = window.least[lesser(first + lane, tiles - 1)];
    const bool reached = first + lane < tiles && within<kPlaceFeatures>(bounds, most);
    for (unsigned near = __ballot_sync(kFullWarp, reached); near && open; near &= near - 1) {
      const int at = lesser((first + __ffs(near) - 1) * kWarp + lane, kept - 1);
      const Entry column(ranking, window.entries[at]);
      unsigned hits = rows.hit_by(ranking.overlap, column, open, kFullWarp);
      for (int step = kWarp / 2; step > 0; step /= 2) {
        hits |= __shfl_xor_sync(kFullWarp, hits, step);
      }
      open &= ~hits;
    }
  }
  if (i < count && !(open >> lane & 1)) {
    const Verdicts verdict{0, 1u << rank % kWarp};
    atomicOr(&ranking.tiles[rank / kWarp].verdicts, bit_cast<unsigned long long>(verdict));
  }
}

// Marks the window's rows that the boxes kept so far suppress.
template <class Overlap>
void screen(const Window<Overlap>& window, const Sorter& sorter, Context& ctx) {
  const int rows = window.end - window.first;
  sorter.sort(window, window.most_kept() + rows, ctx);
  launch(ctx, bound_tiles<Overlap>, blocks_for(window.most_kept(), kScreenThreads), kScreenThreads,
         0, window);
  launch(ctx, screen_rows<Overlap>, dim3(blocks_for(rows, kScreenThreads), kScreenGroups),
         kScreenThreads, 0, window);
}

}  // namespace
}  // namespace rcnn
