// The backward pass of RoIAlign, upright or rotated, as a gather: every pixel adds its bins in a
// fixed order and is written once, so results repeat. A first launch notes each RoI's grid of
// samples (roi/cuda_grids.h); the number of channels chooses the kernel that follows.
#pragma once

#include "roi/cuda_gather_patches.h"
#include "roi/cuda_gather_pixels.h"
#include "roi/cuda_grids.h"

namespace rcnn {
namespace {

constexpr int kFewChannels = 2 * kThreadChannels;  // each set of channels weighs the bins again
constexpr int kLeastImagePatches = 64;             // with fewer, most SMs would idle

template <class Params, class Grid, class T>
struct GridPlanner {
  Params p;
  Grid* grids;
  unsigned* crowd_count;

  RCNN_HD Roi<T> roi(int64_t k) const {
    if (k == 0) *crowd_count = 0;  // find_crowds counts from this; a memset would be a launch
    return p.template roi<T>(k);
  }

  RCNN_HD Rectangle place(int64_t k, const Roi<T>& roi) const {
    const Grid grid(p, k, roi);
    grids[k] = grid;
    return grid.extent();
  }
};

// Writes the gradient of every map.
template <template <class> class Grid, class Params>
void gather_gradients(const Params& p, Context& ctx) {
  const bool by_pixels = p.channels <= kFewChannels &&
                         Patches(p, kPixelRows, kPixelColumns).count >= kLeastImagePatches;
  with_floating_type(p.dtype, [&](auto stored) {
    using S = decltype(stored);
    using T = Compute<S>;
    const GridPlanner<Params, Grid<T>, T> planner{p, ctx.scratch<Grid<T>>(p.rois),
                                                  ctx.scratch<unsigned>(1)};
    const Parts rois = plan(p.rois, planner, ctx);
    if (by_pixels) return gather_by_pixels<S>(p, rois, planner.grids, ctx);
    gather_by_patches<S>(p, rois, planner.grids, planner.crowd_count, ctx);
  });
}

}  // namespace
}  // namespace rcnn
