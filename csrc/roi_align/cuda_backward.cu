// RoIAlign backward, as the gather of roi/cuda_gather.h.
#include "roi/cuda_gather.h"
#include "roi_align/cuda_taps.h"

namespace rcnn {
namespace {

constexpr int kTapsAtOnce = 4;  // columns whose loads are in flight together

template <class Stored>
struct AlignGradient {
  using S = Stored;
  using T = Compute<S>;
  using Params = RoiAlignBackward;
  using Axis = SampleAxis<T>;

  PackedBins<S> grad;

  static RCNN_HD Range pixels(const Axis& axis, int bin) {
    return axis.pixels(bin, axis.samples(bin));
  }

  static RCNN_HD unsigned weigh(const Axis& axis, int bin, Range patch, Pack<T, kPatch>& weights) {
    unsigned touched = 0;
    weights = {};
    for_each_tap_on(axis, bin, patch,
                    [&](int i, T weight) { weights.at[i] = weight, touched |= 1u << i; });
    return touched;
  }

  __device__ __forceinline__ void add_bin(const BinHit& hit, T weight, uint32_t,
                                          T (&sums)[kLaneChannels]) const {
    const Pack<S, kLaneChannels> bin = grad.at(hit.roi, hit.channel, hit.y, hit.x);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c)
      sums[c] = std::fma(weight, widen<T>(bin.at[c]), sums[c]);
  }

  // A few columns of bins at a time: first down their rows, then out to the pixels.
  __device__ __forceinline__ void add(const PartHit<T>& hit, int row, RowSums<T>& sums) const {
    for (unsigned columns = hit.columns; columns;) {
      const int left = __ffs(columns) - 1;
      const unsigned chosen = (columns >> left) % (1u << kTapsAtOnce);
      columns ^= chosen << left;
      T by_column[kTapsAtOnce][kLaneChannels] = {};
      for (unsigned rows = hit.rows; rows; rows &= rows - 1) {
        const int y = __ffs(rows) - 1;
        const T weight = hit.weights[y].at[row];
        Pack<S, kLaneChannels> bins[kTapsAtOnce] = {};
#pragma unroll
        for (int j = 0; j < kTapsAtOnce; ++j) {
          if (chosen >> j & 1)
            bins[j] = grad.at(hit.roi, hit.channel, hit.top + y, hit.left + left + j);
        }
#pragma unroll
        for (int j = 0; j < kTapsAtOnce; ++j) {
#pragma unroll
          for (int c = 0; c < kLaneChannels; ++c) {
            by_column[j][c] = std::fma(weight, widen<T>(bins[j].at[c]), by_column[j][c]);
          }
        }
      }
#pragma unroll
      for (int j = 0; j < kTapsAtOnce; ++j) {
        if (!(chosen >> j & 1)) continue;
        const Pack<T, kPatch> weights = hit.weights[kPartSide + left + j];
#pragma unroll
        for (int x = 0; x < kPatch; ++x) {
          if (weights.at[x] == 0) continue;  // an infinite gradient stays on its own pixels
#pragma unroll
          for (int c = 0; c < kLaneChannels; ++c) {
            sums[x][c] = std::fma(weights.at[x], by_column[j][c], sums[x][c]);
          }
        }
      }
    }
  }
};

}  // namespace

void run(const RoiAlignBackward& p, Context& ctx) {
  with_floating_type(p.dtype, [&](auto stored) {
    using S = decltype(stored);
    gather_gradients(p, AlignGradient<S>{packed_bins<S>(p, p.pooled, ctx)}, ctx);
  });
}

}  // namespace rcnn
