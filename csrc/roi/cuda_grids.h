// What the gather of roi/cuda_gather.h needs to know of a RoI's samples. A Grid gives:
//   Grid(p, k, roi)                          the samples of a valid RoI
//   extent()                                 a rectangle that holds every pixel that they read
//   bins_near(pixels)                        a rectangle that holds every bin that reads those
//   weigher<Rows, Columns>(y, top, left)     a function of x: bin (y, x)'s weights on that many
//                                            pixels, row by row
// Below are the pieces that upright and rotated grids share.
#pragma once

#include <cmath>
#include <limits>

#include "roi/roi.h"

namespace rcnn {

constexpr int kFewSamples = 8;  // along a bin; finding those that count would cost more

// The weight of the i-th of some pixels in the linear interpolation at `position` from the first.
template <class T>
RCNN_HD T weight_on(int i, T position) {
  return std::fmax(1 - std::fabs(position - static_cast<T>(i)), T{0});
}

// Finds bins by position along one axis, without a search.
template <class T>
struct alignas(16) BinSpacing {
  T low, high;  // the first bin's samples lie between them, with room for any bin's rounding
  T per_pixel;  // negative if the bins run backwards
  T bins;

  // An Axis gives `start`, `bin_size`, `grid` and a `position(bin, i)` that grows with i.
  template <class Axis>
  RCNN_HD BinSpacing(const Axis& axis, int count)
      : per_pixel(1 / axis.bin_size), bins(static_cast<T>(count)) {
    const T far = std::fabs(axis.start) + std::fabs(axis.bin_size) * bins + 1;
    const T rounding = far * (16 * std::numeric_limits<T>::epsilon());
    low = axis.position(0, 0) - rounding, high = axis.position(0, axis.grid - 1) + rounding;
  }

  // At least the bins with a sample from `from` to `to`. A NaN from an overflow leaves out none.
  RCNN_HD Range bins_in(T from, T to) const {
    const T a = (from - high) * per_pixel, b = (to - low) * per_pixel;
    const T first = std::ceil(per_pixel < 0 ? b : a), last = std::floor(per_pixel < 0 ? a : b);
    return {static_cast<int>(std::fmin(std::fmax(first, T{0}), bins)),
            static_cast<int>(std::fmax(std::fmin(last + 1, bins), T{0}))};
  }
};

}  // namespace rcnn
