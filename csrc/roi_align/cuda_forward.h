// Pooling by weighted taps on CUDA, all levels in one launch. A block builds its tile's taps in
// shared memory, sums its bins in one of the ways of roi_align/cuda_sums.h, and writes the tile.
// Bound by reads from the L2 cache.
#pragma once

#include "roi_align/cuda_sums.h"

namespace rcnn {
namespace {

// Blocks on an SM, as many as leave each thread the registers that it needs: more with 64-bit
// sums or offsets, which is when a tap outgrows 8 bytes.
template <class Sums>
constexpr int kAlignBlocks = sizeof(Tap<typename Sums::T, typename Sums::Offset>) == 8 ? 4 : 2;

// Each bin reads `p.bin_stride` elements further into the map than the one before it.
template <class Params, class Sums>
__global__ void __launch_bounds__(kRoiThreads, kAlignBlocks<Sums>)
    align_tiles(const __grid_constant__ Params p, Tiling tiling) {
  using S = typename Sums::S;
  using T = typename Sums::T;
  using Offset = typename Sums::Offset;
  using Source = TapSource<decltype(row_axis(p, Roi<T>{})), Offset>;
  // Shared, so that most warps skip the set-up and the sums have the registers to themselves.
  __shared__ TilePlace place;
  __shared__ TileInput<S, Offset> input;
  __shared__ Source row_source, column_source;
  T* staged = dynamic_shared<T>();

  // The first warp sees to the rows and the second to the columns, a lane for each bin.
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  TapTable<T, Offset>& table = warp == 0 ? input.rows : input.columns;
  Source& source = warp == 0 ? row_source : column_source;
  if (warp < 2 && lane == 0) {
    const TilePlace tile = place_of_block(p, tiling);
    const Roi<T> roi = p.template roi<T>(tile.roi);
    const Planes& map = p.levels[roi.level].map;
    const Offset row_stride = map.row_stride, column_stride = map.column_stride;
    const Offset bin_stride = p.bin_stride;
    if (warp == 0) {
      const S* const data = static_cast<const S*>(map.data);
      place = tile;
      input.planes = roi.valid ? data + map.offset(roi.image, tile.channel) : nullptr;
      input.channel_stride = map.channel_stride;
      source = {row_axis(p, roi), tile.top, tile.rows, row_stride, bin_stride * p.pooled.width};
    } else {
      source = {column_axis(p, roi), tile.left, tile.columns, column_stride, bin_stride};
    }
    table.share_among(source.bins);
    if (!roi.valid) source.bins = 0;  // so that no lane fills the table
  }
  __syncwarp();

  // One round, unless a bin has more taps than its share of a table. Then the rounds go through all
  // the columns' samples for each share of the rows'.
  bool more = false, more_columns = false;
  for (bool first_round = true;; first_round = false) {
    const bool fills = warp == 1 || (warp == 0 && !more_columns);
    if (fills && lane < source.bins) {
      more = Source{source}.fill(table, lane, warp == 0 ? !first_round : more_columns);
    }
    more_columns = __syncthreads_or(more && warp == 1);
    if (input.planes) Sums::add(Tile(place, tiling), input, first_round, staged);
    if (!__syncthreads_or(more)) break;
  }

  const bool valid = input.planes;
  Tile(place, tiling).for_each_value(p.pooled, [&](int slot, int64_t offset) {
    static_cast<S*>(p.pooled.data)[offset] = narrow<S>(valid ? staged[slot] : T{NAN});
  });
}

// Whether 32 bits hold the offset of any element within its image.
inline bool has_short_offsets(const RoiParams& p) {
  return std::all_of(p.levels, p.levels + p.level_count, [&](const Level& level) {
    const Planes& map = level.map;
    const double span = 1.0 * p.channels * map.channel_stride + 1.0 * map.height * map.row_stride +
                        1.0 * map.width * map.column_stride;
    return span < 0x1p32;
  });
}

// Whether neighbouring threads would best read neighbouring channels.
template <class Params>
bool reads_along_channels(const Params& p) {
  const Planes& map = p.levels[0].map;
  return p.bin_stride == 0 && map.channel_stride < map.column_stride;
}

template <class Sums, class Params>
void pool_with(const Params& p, Context& ctx) {
  using T = typename Sums::T;
  Tiling tiling(p, sizeof(T), Sums::kChannels);
  tiling.along_channels = reads_along_channels(p);
  launch(ctx, align_tiles<Params, Sums>, tiling.blocks, Sums::threads(tiling),
         tiling.values() * sizeof(T), p, tiling);
}

// Pools maps of S, which if `Packed` can be read 16 bytes at a time.
template <class S, bool Packed, class Params>
void pool_by_taps(const Params& p, Context& ctx) {
  constexpr int kScalars = kGroup<S, false>;
  if (!has_short_offsets(p)) return pool_with<ThreadSums<S, int64_t, kScalars, false>>(p, ctx);
  if constexpr (!Packed) {
    if (p.channels == 1) return pool_with<ThreadSums<S, uint32_t, 1, false>>(p, ctx);
    if (!reads_along_channels(p) && QuadSums<S>::suit(p)) return pool_with<QuadSums<S>>(p, ctx);
  }
  pool_with<ThreadSums<S, uint32_t, kGroup<S, Packed>, Packed>>(p, ctx);
}

}  // namespace
}  // namespace rcnn
