// How CUDA blocks share out the gradient of the maps: in patches of pixels. In training most RoIs
// pile up on a few objects, so a launch first finds the crowded patches, which get more blocks.
#pragma once

#include "roi/cuda_parts.h"

namespace rcnn {
namespace {

enum class Load : uint8_t { none, usual, crowded };

struct alignas(16) Patch {
  unsigned image;
  int top, left;
  uint8_t level;
  Load load;

  RCNN_HD int64_t map() const { return map_index(image, level); }
  RCNN_HD Rectangle pixels(int rows, int columns) const {
    return {{top, top + rows}, {left, left + columns}};
  }
};

// All maps, cut into patches. The coarsest level comes first: its patches have the most to add.
struct Patches {
  unsigned count = 0, first[kMaxLevels] = {};
  Planes maps[kMaxLevels] = {};

  Patches(const RoiParams& p, int rows, int columns) {
    for (int level = p.level_count - 1; level >= 0; --level) {
      const Planes& map = maps[level] = p.levels[level].map;
      first[level] = count;
      count = blocks_for(
          count + p.images * ceil_div(map.height, rows) * ceil_div(map.width, columns), 1);
    }
  }

  template <int Rows, int Columns>
  RCNN_HD Patch at(unsigned index) const {
    int level = 0;
    while (index < first[level]) ++level;
    index -= first[level];
    const unsigned across = ceil_div(maps[level].width, Columns),
                   down = ceil_div(maps[level].height, Rows);
    const int left = index % across * Columns, top = index / across % down * Rows;
    return {index / across / down, top, left, static_cast<uint8_t>(level), Load::usual};
  }
};

// A patch is crowded if more than `limit` bins lie on it, so no more than `most` can be.
struct Crowds {
  double limit;
  unsigned most;
  Patch* all;       // with their loads
  Patch* crowded;   // in any order, which changes no result
  unsigned* count;  // of those; 0 beforehand
};

RCNN_HD float area_of(const Rectangle& pixels) {
  return static_cast<float>(pixels.rows.size()) * static_cast<float>(pixels.columns.size());
}

// A warp for each patch. A RoI's `bins` are taken to lie evenly over its extent.
template <int Rows, int Columns>
__global__ void __launch_bounds__(kRoiThreads)
    find_crowds(const __grid_constant__ Patches patches, Parts rois, double bins, Crowds crowds) {
  const unsigned index = global_thread() / kWarp, lane = threadIdx.x % kWarp;
  if (index >= patches.count) return;
  Patch patch = patches.at<Rows, Columns>(index);
  const Rectangle pixels = patch.pixels(Rows, Columns);
  double covered = 0;  // in RoIs
  RunsOnMap runs(rois, patch.map());
  for (int first = runs.next(); first >= 0; first = runs.next()) {
    float in_run = 0;
#pragma unroll
    for (int i = 0; i < kRoiThreads; i += kWarp) {
      const int roi = first + i + lane;
      const Rectangle extent = rois.extents[roi];
      const float share = __fdividef(
          area_of({overlap(extent.rows, pixels.rows), overlap(extent.columns, pixels.columns)}),
          area_of(extent));
      in_run += rois.meets(roi, patch.map(), pixels) ? share : 0;
    }
    covered += in_run;
  }
  for (int step = kWarp / 2; step > 0; step /= 2) {
    covered += __shfl_xor_sync(kFullWarp, covered, step);
  }
  if (lane > 0) return;
  patch.load = covered * bins > crowds.limit ? Load::crowded
               : covered > 0                 ? Load::usual
                                             : Load::none;
  crowds.all[index] = patch;
  if (patch.load == Load::crowded) crowds.crowded[atomicAdd(crowds.count, 1u)] = patch;
}

}  // namespace
}  // namespace rcnn
