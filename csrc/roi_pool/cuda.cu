// RoIPool forward, on the tiles of roi/cuda_tiles.h. A thread scans one bin for a group of
// channels; where a tile has too few of those to fill its block, a team of threads shares each.
// Bound by the comparisons and by reads from the L2 cache.
#include "roi/cuda_channels_last.h"
#include "roi_pool/cuda_bin.h"

namespace rcnn {
namespace {

// With channels first, a warp's load touches a cache line for each row of bins, and more if the
// bins are wide. A channels-last copy repays itself once the RoIs read each pixel a few times.
constexpr int kLeastCopiedChannels = 16;  // 64 contiguous bytes of floats
constexpr int kLeastRoisPerCopy = 32;     // in an image, of which a typical RoI covers 5%
constexpr int kMostPixelsPerRoi = 256;    // so that the copy is in proportion to the output

// Blocks on an SM; left to choose, ptxas spills to fit in more.
template <class S, bool Packed>
constexpr int kResident = sizeof(S) == 4 && Packed ? 4 : 3;

// The pixels of a tile's bins, which one warp works out for the block.
struct TileBins {
  Range rows[kMaxTileSide], columns[kMaxTileSide];
  int64_t image;  // -1 if the RoI is not valid

  template <class T>
  __device__ __forceinline__ void fill(const RoiPoolForward& p, const Tile& tile) {
    if (threadIdx.x >= kMaxTileSide) return;
    const Roi<T> roi = p.roi<T>(tile.roi);
    if (threadIdx.x == 0) image = roi.valid ? roi.image : -1;
    if (!roi.valid) return;
    rows[threadIdx.x] = row_axis(p, roi).pixels(tile.top + threadIdx.x);
    columns[threadIdx.x] = column_axis(p, roi).pixels(tile.left + threadIdx.x);
  }
};

// Calls `body(item, member)` for this thread's shares of the tile's items. Neighbouring threads go
// along the channels or along the pixels, whichever lie closer.
template <int Group, bool Packed, class F>
__device__ __forceinline__ void for_each_share(const Tile& tile, Divisor team, F body) {
  const Tiling& tiling = tile.tiling;
  const bool along_channels = Packed || tiling.along_channels;
  const Divisor inner = along_channels ? tiling.groups : team;
  const int shares = tiling.groups.value * tiling.bins.value * team.value;
  for (int i = threadIdx.x; i < shares; i += kRoiThreads) {
    const int rest = inner.quotient(i), fast = i - rest * inner.value;
    const int slow = tiling.bins.quotient(rest), bin = rest - slow * tiling.bins.value;
    const int group = along_channels ? fast : slow, member = along_channels ? slow : fast;
    const int y = tiling.columns.quotient(bin), x = bin - y * tiling.columns.value;
    const TileItem item{y, x, bin, Packed ? group * Group : group,
                        Packed ? 1 : tiling.groups.value};
    if (y < tile.rows && x < tile.columns && item.channel < tile.channels) body(item, member);
  }
}

// Each member of a team stages a whole tile. Without `Places`, no argmax is wanted and a team is
// one thread, so the maxima's places are not tracked.
template <class S, bool Packed, bool Places>
__global__ void __launch_bounds__(kRoiThreads, kResident<S, Packed>)
    pool_tiles(RoiPoolForward p, Tiling tiling, Divisor team) {
  using T = Compute<S>;
  constexpr int kChannels = kGroup<S, Packed>;
  __shared__ TileBins bins;
  const int members = Places ? team.value : 1, staged = members * tiling.values();
  T* values = dynamic_shared<T>();
  int32_t* places = reinterpret_cast<int32_t*>(values + staged);
  const Tile tile(p, tiling);
  const Planes map = p.levels[0].map;
  bins.fill<T>(p, tile);
  __syncthreads();
  const bool valid = bins.image >= 0;
  if (valid) {
    for_each_share<kChannels, Packed>(tile, team, [&](const TileItem& item, int member) {
      const GroupReader<S, Packed> reader(map, bins.image, tile, item);
      const auto read = [&](int64_t offset) { return reader(offset * sizeof(S)); };
      Maximum<T> best[kChannels];
      scan_bin(map, {bins.rows[item.y], bins.columns[item.x]}, member, members, read, best);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const int slot = member * tiling.values() + tile.slot(item, c);
        values[slot] = best[c].value;
        if (Places) places[slot] = best[c].place;
      }
    });
  }
  __syncthreads();
  if (valid && members > 1) {
    tile.for_each_value(p.pooled, [&](int slot, int64_t) {
      Maximum<T> best{values[slot], places[slot]};
#pragma unroll 1
      for (int other = slot + tiling.values(); other < staged; other += tiling.values()) {
        best.merge({values[other], places[other]});
      }
      values[slot] = best.value, places[slot] = best.place;
    });
  }
  tile.for_each_value(p.pooled, [&](int slot, int64_t offset) {
    static_cast<S*>(p.pooled.data)[offset] = narrow<S>(valid ? values[slot] : T{NAN});
    if (Places && p.argmax) p.argmax[offset] = valid ? places[slot] : kNoPixel;
  });
}

bool repays_a_copy(const RoiPoolForward& p) {
  const Planes& map = p.levels[0].map;
  const int64_t least_rois = std::max<int64_t>(kLeastRoisPerCopy, map.pixels() / kMostPixelsPerRoi);
  return map.channel_stride != 1 && p.channels >= kLeastCopiedChannels && p.images > 0 &&
         p.rois / p.images >= least_rois;
}

}  // namespace

void run(const RoiPoolForward& given, Context& ctx) {
  RoiPoolForward p = given;
  if (repays_a_copy(p)) {
    with_floating_type(p.dtype, [&](auto stored) {
      Planes& map = p.levels[0].map;
      map = channels_last<decltype(stored)>(map, p.images, p.channels, ctx);
    });
  }
  with_map_access(p, [&](auto stored, auto packed) {
    using S = decltype(stored);
    constexpr bool kPacked = decltype(packed)::value;
    const Tiling tiling(p, sizeof(Compute<S>), kGroup<S, kPacked>);
    const int team = std::max(kRoiThreads / (tiling.groups.value * tiling.bins.value), 1);
    const bool places = p.argmax || team > 1;
    const size_t value_bytes = sizeof(Compute<S>) + (places ? sizeof(int32_t) : 0);
    launch(ctx, places ? pool_tiles<S, kPacked, true> : pool_tiles<S, kPacked, false>,
           tiling.blocks, kRoiThreads, team * tiling.values() * value_bytes, p, tiling,
           Divisor(team));
  });
}

}  // namespace rcnn
