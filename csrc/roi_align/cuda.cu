// RoIAlign forward, as the kernel of roi_align/cuda_forward.h.
#include "roi_align/cuda_forward.h"

namespace rcnn {

void run(const RoiAlignForward& p, Context& ctx) {
  with_map_access(p, [&](auto stored, auto packed) {
    pool_by_taps<decltype(stored), decltype(packed)::value>(p, ctx);
  });
}

}  // namespace rcnn
