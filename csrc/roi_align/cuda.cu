// RoIAlign forward, as the kernel of roi_align/cuda_taps.h.
#include "roi_align/cuda_taps.h"

namespace rcnn {

void run(const RoiAlignForward& p, Context& ctx) {
  with_map_access(p, [&](auto stored, auto packed) {
    using S = decltype(stored);
    constexpr bool kPacked = decltype(packed)::value;
    const Tiling tiling(p, sizeof(Compute<S>), kGroup<S, kPacked>);
    launch(ctx, align_tiles<RoiAlignForward, S, kPacked>, tiling.blocks, kRoiThreads,
           tiling.values() * sizeof(Compute<S>), p, tiling);
  });
}

}  // namespace rcnn
