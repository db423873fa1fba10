// Position-sensitive pooling. Forward is RoIAlign's kernel, with each bin on planes of its own.
// Backward is a gather: a block owns one bin's planes for a few output channels over 8 x 32 pixels,
// a thread one pixel of them. It adds the RoIs whose bin touches them in index order and writes
// once: no atomics, so results repeat. Bound by the write, which fills whole sectors only on NCHW.
#include "ps_roi/ps_roi.h"
#include "roi/cuda_parts.h"
#include "roi_align/cuda_forward.h"

namespace rcnn {
namespace {

constexpr int kRows = kRoiThreads / kWarp;  // of a block's pixels; a warp for each
constexpr int kPlanes = 16;                 // a thread's sums

struct StridedParams : PsRoiParams {
  int64_t bin_stride;
};

// The map as [N, output channels, H, W] for the first bin.
Planes first_bin_of(const PsRoiParams& p) {
  Planes map = p.levels[0].map;
  map.channel_stride *= p.pooled.pixels();
  return map;
}

template <class T>
struct AxesPlanner {
  PsRoiBackward p;
  PsAxis<T>* axes;  // for each RoI its rows, then its columns
  Range* spans;     // [PH + PW, K]: the pixels that each row of bins reads, then each column

  RCNN_HD Roi<T> roi(int64_t k) const { return p.roi<T>(k); }

  RCNN_HD Rectangle place(int64_t k, const Roi<T>& roi) const {
    return {keep(row_axis(p, roi), p.pooled.height, axes[2 * k], spans + k),
            keep(column_axis(p, roi), p.pooled.width, axes[2 * k + 1],
                 spans + p.pooled.height * p.rois + k)};
  }

  RCNN_HD Range keep(const PsAxis<T>& axis, int bins, PsAxis<T>& to, Range* own_spans) const {
    to = axis;
    Range pixels{0, 0};
    for (int bin = 0; bin < bins; ++bin) {
      pixels = hull(pixels, own_spans[bin * p.rois] = axis.pixels(bin, axis.samples(bin)));
    }
    return pixels;
  }
};

template <class S, class T = Compute<S>>
__global__ void __launch_bounds__(kRoiThreads, sizeof(T) == 4 ? 3 : 1)
    gather_bins(Planes grad, Planes map, int64_t bin_stride, int64_t all_channels, unsigned slices,
                Parts parts, const PsAxis<T>* axes, const Range* spans) {
  __shared__ T weights[kWarp][kRows + kWarp + 1];  // of each hit: rows, columns, padding to odd
  __shared__ Pack<T, kPlanes> grads[kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  // Bins come first, so that blocks that run together fill the same channels-last cache lines.
  const unsigned across = ceil_div(map.width, kWarp), down = ceil_div(map.height, kRows);
  unsigned index = blockIdx.x;
  const int bin_x = index % grad.width, bin_y = (index /= grad.width) % grad.height;
  const int left = (index /= grad.height) % across * kWarp, top = (index /= across) % down * kRows;
  const int64_t channel = int64_t{(index /= down) % slices} * kPlanes, image = index / slices;
  const int channels = static_cast<int>(lesser<int64_t>(kPlanes, all_channels - channel));
  const Rectangle patch{{top, top + kRows}, {left, left + kWarp}};

  T sums[kPlanes] = {};
  const auto bin_meets = [&](int64_t k) {
    return patch.meets(
        {spans[bin_y * parts.count + k], spans[(grad.height + bin_x) * parts.count + k]});
  };
  const auto add = [&](const Hits& hits) {
    if (warp < 2 && lane < hits.size) {
      T* const own = weights[lane] + warp * kRows;
      const Range pixels = warp ? Range{left, left + kWarp} : Range{top, top + kRows};
      const PsAxis<T> axis = axes[2 * hits[lane] + warp];
      for (int i = 0; i < pixels.size(); ++i) own[i] = 0;
      for_each_tap_on(axis, warp ? bin_x : bin_y, pixels,
                      [&](int i, T weight) { own[i] = weight; });
    }
    for (int i = threadIdx.x; i < hits.size * kPlanes; i += kRoiThreads) {
      const int h = i / kPlanes, c = i % kPlanes;
      const int64_t offset = grad.offset(hits[h], channel + c, bin_y, bin_x);
      grads[h].at[c] = c < channels ? widen<T>(static_cast<const S*>(grad.data)[offset]) : 0;
    }
    __syncthreads();
    unsigned on_row = __ballot_sync(kFullWarp, lane < hits.size && weights[lane][warp] != 0);
    for (; on_row; on_row &= on_row - 1) {
      const int h = __ffs(on_row) - 1;
      const T weight = weights[h][warp] * weights[h][kRows + lane];
      if (weight == 0) continue;  // an infinite gradient stays on its own pixels
      const Pack<T, kPlanes> bins = grads[h];
#pragma unroll
      for (int c = 0; c < kPlanes; ++c) sums[c] = std::fma(weight, bins.at[c], sums[c]);
    }
  };
  for_each_batch<kWarp>(parts, map_index(image, 0), patch, bin_meets, add);

  if (top + warp >= map.height || left + lane >= map.width) return;
  S* const pixel = static_cast<S*>(map.data) + map.offset(image, channel, top + warp, left + lane) +
                   (bin_y * grad.width + bin_x) * bin_stride;
#pragma unroll
  for (int c = 0; c < kPlanes; ++c) {
    if (c < channels) pixel[c * map.channel_stride] = narrow<S>(sums[c]);
  }
}

}  // namespace

void run(const PsRoiForward& p, Context& ctx) {
  StridedParams strided{p, p.levels[0].map.channel_stride};
  strided.levels[0].map = first_bin_of(p);
  with_floating_type(p.dtype,
                     [&](auto stored) { pool_by_taps<decltype(stored), false>(strided, ctx); });
}

void run(const PsRoiBackward& p, Context& ctx) {
  const Planes& map = p.levels[0].map;
  const unsigned slices = blocks_for(p.channels, kPlanes);
  const int64_t blocks = p.images * slices * p.pooled.pixels() * ceil_div(map.height, kRows) *
                         ceil_div(map.width, kWarp);
  with_floating_type(p.dtype, [&](auto stored) {
    using S = decltype(stored);
    using T = Compute<S>;
    const AxesPlanner<T> planner{p, ctx.scratch<PsAxis<T>>(2 * p.rois),
                                 ctx.scratch<Range>(p.rois * (p.pooled.height + p.pooled.width))};
    const Parts parts = plan(p.rois, planner, ctx);
    launch(ctx, gather_bins<S>, blocks_for(blocks, 1), kRoiThreads, 0, p.pooled, first_bin_of(p),
           map.channel_stride, p.channels, slices, parts, planner.axes, planner.spans);
  });
}

}  // namespace rcnn
