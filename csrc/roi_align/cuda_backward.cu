// RoIAlign backward, as the gather of roi/cuda_gather.h. A bin's weight on a pixel is the product
// of its weights on the pixel's row and column.
#include "roi/cuda_gather.h"
#include "roi_align/roi_align.h"

namespace rcnn {
namespace {

// One axis of a RoI with all its bins.
template <class T>
struct GridAxis {
  SampleAxis<T> axis;
  BinSpacing<T> spacing;

  RCNN_HD GridAxis(const SampleAxis<T>& axis, int bins) : axis(axis), spacing(axis, bins) {}

  RCNN_HD Range extent() const {
    if (axis.grid == 0) return {};
    const int last = static_cast<int>(spacing.bins) - 1;
    const T low = axis.position(axis.inverted() ? last : 0, 0);
    const T high = axis.position(axis.inverted() ? 0 : last, axis.grid - 1);
    if (high < -1 || low > static_cast<T>(axis.size)) return {};
    return {sample_at(low, axis.size).pixel, sample_at(high, axis.size).end()};
  }

  RCNN_HD Range bins_near(Range pixels) const {
    return spacing.bins_in(static_cast<T>(pixels.begin - 1), static_cast<T>(pixels.end));
  }

  // A bin's weights on N pixels from `pixel` on, times the number of its samples.
  template <int N>
  RCNN_HD Pack<T, N> weights(int bin, int pixel) const {
    const T edge = static_cast<T>(pixel);
    int i = 0;
    if (axis.grid > kFewSamples) {
      i = first_where(axis.grid, [&](int i) { return axis.position(bin, i) >= edge - 1; });
    }
    Pack<T, N> sums = {};
#pragma unroll 1
    for (; i < axis.grid; ++i) {
      const T position = axis.position(bin, i);
      if (position - edge > N) break;
      if (!axis.on_map(position)) continue;
      const T inside = between_centres(position, axis.size) - edge;
#pragma unroll
      for (int n = 0; n < N; ++n) sums.at[n] += weight_on(n, inside);
    }
    return sums;
  }
};

template <class T>
struct UprightGrid {
  GridAxis<T> down, across;
  T share;  // of a sample in its bin

  RCNN_HD UprightGrid(const RoiAlignParams& p, int64_t, const Roi<T>& roi)
      : down{row_axis(p, roi), p.pooled.height},
        across{column_axis(p, roi), p.pooled.width},
        share(1 / (static_cast<T>(down.axis.grid) * static_cast<T>(across.axis.grid))) {}

  RCNN_HD Rectangle extent() const { return {down.extent(), across.extent()}; }

  RCNN_HD Rectangle bins_near(const Rectangle& pixels) const {
    return {down.bins_near(pixels.rows), across.bins_near(pixels.columns)};
  }

  template <int Rows, int Columns>
  RCNN_HD auto weigher(int y, int top, int left) const {
    return [this, left, rows = down.template weights<Rows>(y, top)](int x) {
      const Pack<T, Columns> columns = across.template weights<Columns>(x, left);
      Pack<T, Rows * Columns> products;
#pragma unroll
      for (int i = 0; i < Rows * Columns; ++i) {
        products.at[i] = rows.at[i / Columns] * share * columns.at[i % Columns];
      }
      return products;
    };
  }
};

}  // namespace

void run(const RoiAlignBackward& p, Context& ctx) { gather_gradients<UprightGrid>(p, ctx); }

}  // namespace rcnn
