// The gather of roi/cuda_gather.h for images, whose few channels would leave most lanes idle. A
// thread owns a few pixels of a column and a few channels. It weighs its own bins, and reads the
// output's gradient as it lies. Bound by the instructions that weigh.
#pragma once

#include "roi/cuda_patches.h"

namespace rcnn {
namespace {

constexpr int kThreadRows = 2;      // they share the weighing of a bin's columns
constexpr int kThreadChannels = 4;  // a colour image's, and one for a mask
constexpr int kPixelColumns = 16,
              kPixelRows = kRoiThreads / kPixelColumns * kThreadRows;  // a patch

template <class S, class Grid, class T = Compute<S>>
__global__ void __launch_bounds__(kRoiThreads, sizeof(T) == 4 ? 3 : 1)
    gather_pixels(const __grid_constant__ Patches patches, Parts rois, const Grid* grids,
                  Planes grad, int all_channels, unsigned slices) {
  const Patch patch = patches.at<kPixelRows, kPixelColumns>(blockIdx.x / slices);
  const int channel = blockIdx.x % slices * kThreadChannels, channels = all_channels - channel;
  const int top = patch.top + threadIdx.x / kPixelColumns * kThreadRows;
  const int column = patch.left + threadIdx.x % kPixelColumns;
  const Rectangle own{{top, top + kThreadRows}, {column, column + 1}};
  T sums[kThreadRows][kThreadChannels] = {};
  const auto add = [&](const Hits& hits) {
    for (int h = 0; h < hits.size; ++h) {
      const Grid grid = grids[hits[h]];
      const Rectangle bins = grid.bins_near(own);
      if (bins.empty()) continue;
      for (int y = bins.rows.begin; y < bins.rows.end; ++y) {
        const auto weigh = grid.template weigher<kThreadRows, 1>(y, top, column);
        const S* bin =
            static_cast<const S*>(grad.data) + grad.offset(hits[h], channel, y, bins.columns.begin);
        for (int x = bins.columns.begin; x < bins.columns.end; ++x, bin += grad.column_stride) {
          T values[kThreadChannels];
#pragma unroll
          for (int c = 0; c < kThreadChannels; ++c) {
            values[c] = c < channels ? widen<T>(bin[c * grad.channel_stride]) : 0;
          }
          const auto weights = weigh(x);
#pragma unroll
          for (int i = 0; i < kThreadRows; ++i) {
            if (weights.at[i] == 0) continue;  // an infinite gradient stays on its own pixels
#pragma unroll
            for (int c = 0; c < kThreadChannels; ++c)
              sums[i][c] = std::fma(weights.at[i], values[c], sums[i][c]);
          }
        }
      }
    }
  };
  for_each_batch<kMostHits>(
      rois, patch.map(), patch.pixels(kPixelRows, kPixelColumns), [](int64_t) { return true; },
      add);
  const Planes& map = patches.maps[patch.level];
#pragma unroll
  for (int i = 0; i < kThreadRows * kThreadChannels; ++i) {
    const int y = i / kThreadChannels, c = i % kThreadChannels;
    if (top + y < map.height && column < map.width && c < channels) {
      static_cast<S*>(map.data)[map.offset(patch.image, channel + c, top + y, column)] =
          narrow<S>(sums[y][c]);
    }
  }
}

template <class S, class Grid>
void gather_by_pixels(const RoiParams& p, const Parts& rois, const Grid* grids, Context& ctx) {
  const Patches patches(p, kPixelRows, kPixelColumns);
  const unsigned slices = blocks_for(p.channels, kThreadChannels);
  launch(ctx, gather_pixels<S, Grid>, blocks_for(int64_t{patches.count} * slices, 1), kRoiThreads,
         0, patches, rois, grids, p.pooled, static_cast<int>(p.channels), slices);
}

}  // namespace
}  // namespace rcnn
