// RoIAlign of rotated boxes. Forward, on the tiles of roi/cuda_tiles.h: a thread sums one bin's
// samples for a group of channels. Bound by reads from the L1 and L2 caches. Backward is the gather
// of roi/cuda_gather.h.
#include "roi/cuda_gather.h"
#include "roi_align_rotated/roi_align_rotated.h"

namespace rcnn {
namespace {

// Calls `visit(point)` for a bin's samples on the map, which `box` holds, and `end_row()` after
// each row of them.
template <class T, class F, class G>
RCNN_HD void for_each_sample(const Lattice<T>& lattice, int y, int x, const Box<T>& box, F visit,
                             G end_row) {
  const Range down = lattice.down.samples(y, lattice.down.shadow);
  const Range all = lattice.across.samples(x, lattice.across.shadow);
  for (int i = down.begin; i < down.end && !all.empty(); ++i) {
    const T v = lattice.down.position(y, i);
    const Range across = all.size() <= kFewSamples
                             ? all
                             : lattice.across.samples(
                                   x, lattice.crossing(box, lattice.across, lattice.down, {v, v}));
#pragma unroll 1
    for (int j = across.begin; j < across.end; ++j) {
      const MapPoint<T> at = lattice.point(v, lattice.across.position(x, j));
      if (lattice.on_map(at)) visit(at);
    }
    end_row();
  }
}

template <class S, bool Packed>
__global__ void __launch_bounds__(kRoiThreads, sizeof(S) == 8 ? 1 : 2)
    align_rotated_tiles(const __grid_constant__ RotatedForward p, Tiling tiling) {
  using T = Compute<S>;
  constexpr int kChannels = kGroup<S, Packed>;
  __shared__ Lattice<T> shared_lattice;
  T* staged = dynamic_shared<T>();
  const Tile tile(p, tiling);
  const Roi<T> roi = p.roi<T>(tile.roi);
  const Planes& map = p.levels[0].map;
  if (threadIdx.x == 0) shared_lattice = Lattice<T>(p, tile.roi, roi);
  __syncthreads();
  if (roi.valid) {
    const Lattice<T> lattice = shared_lattice;
    const Box<T> box = lattice.reach({0, map.height}, {0, map.width});
    tile.for_each_item<kChannels, Packed>([&](const TileItem& item) {
      const GroupReader<S, Packed> read(map, roi.image, tile, item);
      T sums[kChannels] = {}, row[kChannels] = {};  // by rows, so that many samples stay accurate
      const auto add = [&](MapPoint<T> at) {
        const Straddle<T> y(at.y, map.height), x(at.x, map.width);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          const int down = corner / 2 ? y.high : y.low, across = corner % 2 ? x.high : x.low;
          const Pack<S, kChannels> pixel = read(map.offset(0, 0, down, across) * sizeof(S));
          const T weight = (corner / 2 ? y.high_weight : y.low_weight) * lattice.share *
                           (corner % 2 ? x.high_weight : x.low_weight);
#pragma unroll
          for (int c = 0; c < kChannels; ++c)
            row[c] = std::fma(weight, widen<T>(pixel.at[c]), row[c]);
        }
      };
      for_each_sample(lattice, tile.top + item.y, tile.left + item.x, box, add, [&] {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) sums[c] += row[c], row[c] = 0;
      });
#pragma unroll
      for (int c = 0; c < kChannels; ++c) staged[tile.slot(item, c)] = sums[c];
    });
  }
  __syncthreads();
  tile.for_each_value(p.pooled, [&](int slot, int64_t offset) {
    static_cast<S*>(p.pooled.data)[offset] = narrow<S>(roi.valid ? staged[slot] : T{NAN});
  });
}

// A RoI's samples as roi/cuda_grids.h describes them.
template <class T>
struct RotatedGrid {
  Lattice<T> lattice;
  BinSpacing<T> down, across;

  RCNN_HD RotatedGrid(const RotatedParams& p, int64_t k, const Roi<T>& roi)
      : lattice(p, k, roi),
        down(lattice.down, p.pooled.height),
        across(lattice.across, p.pooled.width) {}

  RCNN_HD Rectangle extent() const { return lattice.extent(); }

  RCNN_HD Rectangle bins_near(const Rectangle& pixels) const {
    const Box<T> box = lattice.reach(pixels.rows, pixels.columns);
    const Interval<T> rows = lattice.shadow_of(box, lattice.down);
    const Interval<T> columns = lattice.shadow_of(box, lattice.across);
    return {down.bins_in(rows.low, rows.high), across.bins_in(columns.low, columns.high)};
  }

  template <int Rows, int Columns>
  RCNN_HD auto weigher(int y, int top, int left) const {
    return [this, y, top, left](int x) { return weights<Rows, Columns>(y, x, top, left); };
  }

  template <int Rows, int Columns>
  RCNN_HD Pack<T, Rows * Columns> weights(int y, int x, int top, int left) const {
    const auto near = [&](const LatticeAxis<T>& axis, int bin) {
      if (axis.grid <= kFewSamples) return Range{0, axis.grid};
      const Box<T> box = lattice.reach({top, top + Rows}, {left, left + Columns});
      return axis.samples(bin, axis.shadow.within(lattice.shadow_of(box, axis)));
    };
    const Range rows = near(lattice.down, y), columns = near(lattice.across, x);
    Pack<T, Rows * Columns> sums = {};
    for (int i = rows.begin; i < rows.end; ++i) {
#pragma unroll 1
      for (int j = columns.begin; j < columns.end; ++j) {
        const MapPoint<T> at =
            lattice.point(lattice.down.position(y, i), lattice.across.position(x, j));
        if (!lattice.on_map(at)) continue;
        const T row = between_centres(at.y, lattice.height) - static_cast<T>(top);
        const T column = between_centres(at.x, lattice.width) - static_cast<T>(left);
#pragma unroll
        for (int n = 0; n < Rows * Columns; ++n) {
          sums.at[n] =
              std::fma(weight_on(n / Columns, row), weight_on(n % Columns, column), sums.at[n]);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < Rows * Columns; ++n) sums.at[n] *= lattice.share;
    return sums;
  }
};

}  // namespace

void run(const RotatedForward& p, Context& ctx) {
  with_map_access(p, [&](auto stored, auto packed) {
    using S = decltype(stored);
    constexpr bool kPacked = decltype(packed)::value;
    const Tiling tiling(p, sizeof(Compute<S>), kGroup<S, kPacked>);
    launch(ctx, align_rotated_tiles<S, kPacked>, tiling.blocks, kRoiThreads,
           tiling.values() * sizeof(Compute<S>), p, tiling);
  });
}

void run(const RotatedBackward& p, Context& ctx) { gather_gradients<RotatedGrid>(p, ctx); }

}  // namespace rcnn
