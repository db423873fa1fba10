// The gather of roi/cuda_gather.h with lanes along channels. A block owns a patch and a slice of
// channels, and each of its warps a window of the patch (roi/cuda_windows.h). A crowded patch is
// split: it has a block for each window, whose warps take turns at the RoIs and then add up their
// sums in order. Bound by the write where RoIs are sparse, and by instructions where they pile up.
#pragma once

#include "roi/cuda_channels_last.h"
#include "roi/cuda_patches.h"
#include "roi/cuda_windows.h"

namespace rcnn {
namespace {

constexpr int kWindows = kRoiThreads / kWarp;  // in a patch
constexpr int kPatchPixels = kWindows * kWindowPixels;
constexpr int kPatchColumns = 16;  // a whole 32-byte sector of an NCHW map in half precision
constexpr int kPatchRows = kPatchPixels / kPatchColumns;

// Splitting costs instructions, so a patch is split only if it would outlast the others: if it
// holds more than kLeastCrowd bins, and more than 1 / kMostCrowds of all bins times slices of
// channels.
constexpr int kLeastCrowd = 64;
constexpr int kMostCrowds = 400;

// The pixels that a block writes.
struct Region {
  Patch patch;  // moved to the window's corner if the block has only that
  bool split;

  RCNN_HD int rows() const { return split ? kWindowRows : kPatchRows; }
  RCNN_HD int columns() const { return split ? kWindowColumns : kPatchColumns; }
};

// The corner of a patch's i-th window.
RCNN_HD int window_row(int i) { return i / (kPatchColumns / kWindowColumns) * kWindowRows; }
RCNN_HD int window_column(int i) { return i % (kPatchColumns / kWindowColumns) * kWindowColumns; }

// 16 bytes of each lane for each pixel of a patch. The odd pitch avoids bank conflicts.
using Bytes = Pack<uint32_t, 4>;
using Staged = Bytes[kPatchPixels][kWarp + 1];

// Writes a region's `channels` from the `first` on: `staged`, or zeros if it has no RoI.
template <class S>
__device__ __forceinline__ void write_staged(const Staged& staged, const Region& region,
                                             const Planes& map, int64_t first, int channels,
                                             bool packed) {
  constexpr int kPack = LaneChannels<S>::kPack;
  const Patch& patch = region.patch;
  const int rows = lesser(region.rows(), map.height - patch.top);
  const int columns = lesser(region.columns(), map.width - patch.left);
  S* const corner =
      static_cast<S*>(map.data) + map.offset(patch.image, first, patch.top, patch.left);
  const auto bytes = [&](int pixel, int pack) {
    Bytes value = {};
    if (patch.load != Load::none) value = staged[pixel][pack];
    return value;
  };
  if (packed) {  // lanes go along channels
    const int pack = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    if (pack * kPack >= channels) return;
    // Indexed as packs: from a cast of each address, nvcc makes one store for each value.
    Bytes* const packs = reinterpret_cast<Bytes*>(corner) + pack;
    const int64_t down = map.row_stride / kPack, across = map.column_stride / kPack;
#pragma unroll
    for (int i = 0; i < kPatchPixels; i += kWindows) {
      const int y = i / kPatchColumns, x = i % kPatchColumns + warp;
      if (y < rows && x < columns) packs[y * down + x * across] = bytes(i + warp, pack);
    }
    return;
  }
  constexpr int kAbreast = kRoiThreads / kPatchPixels;  // packs; lanes go along pixels
  const int pixel = threadIdx.x % kPatchPixels, y = pixel / kPatchColumns,
            x = pixel % kPatchColumns;
  if (y >= rows || x >= columns) return;
  int pack = threadIdx.x / kPatchPixels;
  S* to = corner + map.offset(0, pack * kPack, y, x);
#pragma unroll 2
  for (; pack * kPack < channels; pack += kAbreast, to += kAbreast * kPack * map.channel_stride) {
    const auto values = bit_cast<Pack<S, kPack>>(bytes(pixel, pack));
#pragma unroll
    for (int c = 0; c < kPack; ++c) {
      if (pack * kPack + c < channels) to[c * map.channel_stride] = values.at[c];
    }
  }
}

// Rounds the j-th pack of a warp's sums to S and puts it at its pixels' places in the region.
template <class S>
__device__ __forceinline__ void stage(const Window<S>& window, int j, bool split, Staged& staged) {
  constexpr int kPack = LaneChannels<S>::kPack;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const auto place = [](int i) { return i / kWindowColumns * kPatchColumns + i % kWindowColumns; };
  const int corner = split ? place(warp) : window_row(warp) * kPatchColumns + window_column(warp);
#pragma unroll
  for (int i = 0; i < kWindowPixels; ++i) {
    Pack<S, kPack> values;
#pragma unroll
    for (int c = 0; c < kPack; ++c) values.at[c] = narrow<S>(window.sums[i][j * kPack + c]);
    if (i == 0 || !split) staged[corner + place(i)][lane] = bit_cast<Bytes>(values);
  }
}

// Leaves in `sums[0]` of the i-th warp the sum of all warps' `sums[i]`.
template <class T, int Count>
__device__ __forceinline__ void join_warps(T (&sums)[kWindowPixels][Count], Staged& staged) {
  static_assert(kWindowPixels == kWindows);
  constexpr int kPack = sizeof(Bytes) / sizeof(T);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
#pragma unroll
  for (int first = 0; first < Count; first += kPack) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWindowPixels; ++i) {
      Pack<T, kPack> own;
#pragma unroll
      for (int c = 0; c < kPack; ++c) own.at[c] = sums[i][first + c];
      staged[i * kWindows + warp][lane] = bit_cast<Bytes>(own);
    }
    __syncthreads();
#pragma unroll
    for (int other = 0; other < kWindows; ++other) {
      const auto theirs = bit_cast<Pack<T, kPack>>(staged[warp * kWindows + other][lane]);
#pragma unroll
      for (int c = 0; c < kPack; ++c) {
        sums[0][first + c] = other ? sums[0][first + c] + theirs.at[c] : theirs.at[c];
      }
    }
  }
}

// The first blocks are kept for the windows of crowded patches; the others take a patch each.
template <class S, class Grid, class T = Compute<S>>
__global__ void __launch_bounds__(kRoiThreads, sizeof(T) == 4 ? 2 : 1)
    gather_patches(const __grid_constant__ Patches patches, Crowds crowds, Parts rois,
                   const Grid* grids, Planes grad, int64_t channels, unsigned slices,
                   int team_lanes) {
  using Lane = LaneChannels<S>;
  constexpr int kSlice = kWarp * Lane::kCount;
  __shared__ union {
    WindowTables<T> tables[kWindows];
    Staged staged;
  } shared;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const unsigned item = blockIdx.x / slices, kept = crowds.most * kWindows;
  const bool split = item < kept;
  if (split && item / kWindows >= *crowds.count) return;
  Patch patch = *(split ? crowds.crowded + item / kWindows : crowds.all + (item - kept));
  if (!split && patch.load == Load::crowded) return;
  if (split) patch.top += window_row(item % kWindows), patch.left += window_column(item % kWindows);
  const Region region{patch, split};
  const int64_t channel = int64_t{blockIdx.x % slices} * kSlice;
  const int slice_channels = static_cast<int>(lesser<int64_t>(kSlice, channels - channel));

  const int own = split ? 0 : warp;
  Window<S> window(patch.top + window_row(own), patch.left + window_column(own),
                   static_cast<const S*>(grad.data) + channel, slice_channels, team_lanes);
  const auto add = [&](const Hits& hits) {
    // The warps of a split block share out the RoIs or, if those are too few, their bins.
    const int roi_turns = split && hits.size >= kWindows ? kWindows : 1;
    const int bin_turns = split && hits.size < kWindows ? kWindows : 1;
    for (int first = warp & (roi_turns - 1); first < hits.size; first += kWarp * roi_turns) {
      const int hit = first + lane * roi_turns;
      window.add_rois(hit < hits.size ? hits[hit] : -1, warp & (bin_turns - 1), bin_turns, grids,
                      grad, shared.tables[warp]);
    }
  };
  if (patch.load != Load::none) {
    for_each_batch<kMostHits>(
        rois, patch.map(), patch.pixels(region.rows(), region.columns()),
        [](int64_t) { return true; }, add);
    window.join_teams();
    if (split) join_warps(window.sums, shared.staged);
  }

  const Planes& map = patches.maps[patch.level];
  const int at_once = team_lanes * Lane::kPack;  // channels
#pragma unroll
  for (int j = 0; j < Lane::kPacks; ++j) {
    if (patch.load != Load::none) {
      __syncthreads();
      stage(window, j, split, shared.staged);
      __syncthreads();
    }
    write_staged<S>(shared.staged, region, map, channel + j * at_once,
                    lesser(slice_channels - j * at_once, at_once),
                    map.channel_stride == 1 && channels % Lane::kPack == 0);
  }
}

// `crowd_count` is 0 by the time that `rois` are planned.
template <class S, class Grid>
void gather_by_patches(const RoiParams& p, const Parts& rois, const Grid* grids,
                       unsigned* crowd_count, Context& ctx) {
  const Patches patches(p, kPatchRows, kPatchColumns);
  const unsigned slices = blocks_for(p.channels, kWarp * LaneChannels<S>::kCount);
  const double bins = static_cast<double>(p.pooled.pixels()), all_bins = bins * p.rois;
  const double limit = std::max<double>(kLeastCrowd, all_bins * slices / kMostCrowds);
  // One more, since the patches' shares of a RoI are rounded.
  const unsigned most = p.rois ? std::min<double>(patches.count, all_bins / limit + 1) : 0;
  const Crowds crowds{limit, most, ctx.scratch<Patch>(patches.count), ctx.scratch<Patch>(most),
                      crowd_count};
  launch(ctx, find_crowds<kPatchRows, kPatchColumns>,
         blocks_for(patches.count, kRoiThreads / kWarp), kRoiThreads, 0, patches, rois, bins,
         crowds);
  const Planes grad = channels_last<S>(p.pooled, p.rois, p.channels, ctx);
  const int64_t blocks = (int64_t{most} * kWindows + patches.count) * slices;
  launch(ctx, gather_patches<S, Grid>, blocks_for(blocks, 1), kRoiThreads, 0, patches, crowds, rois,
         grids, grad, p.channels, slices, Window<S>::team_lanes_for(p.channels));
}

}  // namespace
}  // namespace rcnn
