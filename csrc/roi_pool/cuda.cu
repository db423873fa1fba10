// RoIPool forward. A thread scans one bin for a group of channels, on the tiles of
// roi/cuda_tiles.h. Bound by reads from the L1 and L2 caches.
#include "roi/cuda_tiles.h"
#include "roi_pool/roi_pool.h"

namespace rcnn {
namespace {

// Blocks on an SM; left to choose, ptxas spills to fit in more.
template <class S>
constexpr int kResident = sizeof(S) == 8 ? 3 : 4;

template <class S, bool Packed>
__global__ void __launch_bounds__(kRoiThreads, kResident<S>)
    pool_tiles(RoiPoolForward p, Tiling tiling) {
  using T = Compute<S>;
  constexpr int kChannels = kGroup<S, Packed>;
  T* staged = dynamic_shared<T>();
  int32_t* staged_places = reinterpret_cast<int32_t*>(staged + tiling.values());
  const Tile tile(p, tiling);
  const Roi<T> roi = p.roi<T>(tile.roi);
  const Planes map = p.levels[0].map;
  if (roi.valid) {
    const BinAxis<T> down = row_axis(p, roi), across = column_axis(p, roi);
    tile.for_each_item<kChannels, Packed>([&](const TileItem& item) {
      const GroupReader<S, Packed> read(map, roi.image, tile, item);
      const Range rows = down.pixels(tile.top + item.y),
                  columns = across.pixels(tile.left + item.x);
      const bool empty = rows.empty() || columns.empty();
      T best[kChannels];
      int32_t places[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        best[c] = empty ? 0 : -INFINITY;
        places[c] = empty ? kNoPixel : rows.begin * map.width + columns.begin;
      }
      for (int y = rows.begin; y < rows.end; ++y) {
#pragma unroll 2
        for (int x = columns.begin; x < columns.end; ++x) {
          const Pack<S, kChannels> pixel = read(map.offset(0, 0, y, x) * sizeof(S));
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
            const T value = widen<T>(pixel.at[c]);
            if (beats(value, best[c])) best[c] = value, places[c] = y * map.width + x;
          }
        }
      }
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        staged[tile.slot(item, c)] = best[c];
        if (p.argmax) staged_places[tile.slot(item, c)] = places[c];
      }
    });
  }
  __syncthreads();
  tile.for_each_value(p.pooled, [&](int slot, int64_t offset) {
    static_cast<S*>(p.pooled.data)[offset] = narrow<S>(roi.valid ? staged[slot] : T{NAN});
    if (p.argmax) p.argmax[offset] = roi.valid ? staged_places[slot] : kNoPixel;
  });
}

}  // namespace

void run(const RoiPoolForward& p, Context& ctx) {
  with_map_access(p, [&](auto stored, auto packed) {
    using S = decltype(stored);
    constexpr bool kPacked = decltype(packed)::value;
    const Tiling tiling(p, sizeof(Compute<S>), kGroup<S, kPacked>);
    const size_t value_bytes = sizeof(Compute<S>) + (p.argmax ? sizeof(int32_t) : 0);
    launch(ctx, pool_tiles<S, kPacked>, tiling.blocks, kRoiThreads, tiling.values() * value_bytes,
           p, tiling);
  });
}

}  // namespace rcnn
