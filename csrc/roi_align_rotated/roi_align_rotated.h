// RoIAlign of rotated boxes. The samples lie on a lattice whose two axes turn with the box, so the
// weights do not separate by the map's rows and columns, and every sample is visited.
#pragma once

#include <limits>

#include "common/sin_cos.h"
#include "roi_align/roi_align.h"

namespace rcnn {

// A RoI's `box` holds its centre and its sides; its angle is the last column of `boxes`.
struct RotatedParams : RoiParams {
  int sampling_ratio;  // 0: one sample for each pixel of a bin, rounded up

  template <class T>
  RCNN_HD T degrees(int64_t k) const {
    return boxes.at<T>(k, lists == 0 ? 5 : 4);
  }

  template <class T>
  RCNN_HD Roi<T> roi(int64_t k) const {
    Roi<T> roi = RoiParams::roi<T>(k);
    const T angle = degrees<T>(k);
    roi.valid &= angle - angle == 0;
    return roi;
  }
};

struct RotatedForward : RotatedParams {};
struct RotatedBackward : RotatedParams {};

void run(const RotatedForward& p, Context& ctx);
void run(const RotatedBackward& p, Context& ctx);

template <class V>
struct MapPoint {
  V x, y;
};

// The positions from `low` to `high`.
template <class T>
struct Interval {
  T low, high;

  RCNN_HD Interval within(Interval other) const {
    return {greater(other.low, low), lesser(other.high, high)};
  }
};

// One side of a RoI. Positions are in map pixels from the RoI's centre.
template <class T>
struct LatticeAxis {
  MapPoint<T> direction;
  T start, bin_size, step;
  int bins, grid;      // `grid` samples in each bin
  Interval<T> shadow;  // of the map; samples beyond it add nothing, and are never visited

  LatticeAxis() = default;

  // A negative side mirrors the bins, as an inverted RoI does in RoIAlign.
  RCNN_HD LatticeAxis(T side, MapPoint<T> along, int bins, int sampling_ratio)
      : direction(side < 0 ? MapPoint<T>{-along.x, -along.y} : along),
        start(std::fabs(side) * T{-0.5}),
        bin_size(std::fabs(side) / static_cast<T>(bins)),
        bins(bins) {
    const T adaptive = side > 0 ? lesser(std::ceil(bin_size), T{kMaxGrid}) : 0;
    grid = sampling_ratio > 0 ? sampling_ratio : static_cast<int>(adaptive);
    step = bin_size / static_cast<T>(greater(grid, 1));
  }

  // It never falls as `bin` or `i` grows.
  RCNN_HD T position(int bin, int i) const {
    return start + static_cast<T>(bin) * bin_size + (static_cast<T>(i) + T{0.5}) * step;
  }

  RCNN_HD Range samples(int bin, Interval<T> span) const {
    if (position(bin, 0) >= span.low && position(bin, grid - 1) <= span.high) return {0, grid};
    return {first_where(grid, [&](int i) { return position(bin, i) >= span.low; }),
            first_where(grid, [&](int i) { return position(bin, i) > span.high; })};
  }
};

// One RoI's samples, on a map whose pixel i is centred on i.
template <class T>
struct Lattice {
  MapPoint<T> centre;
  LatticeAxis<T> down, across;
  T share;  // of a sample in its bin
  int height, width;

  Lattice() = default;

  RCNN_HD Lattice(const RotatedParams& p, int64_t k, const Roi<T>& roi)
      : height(p.levels[0].map.height), width(p.levels[0].map.width) {
    const T scale = static_cast<T>(p.levels[0].scale);
    const SinCos<T> turn = sin_cos_degrees(p.degrees<T>(k));
    centre = {roi.box.x1 * scale - T{0.5}, roi.box.y1 * scale - T{0.5}};
    across = {roi.box.x2 * scale, {turn.cos, -turn.sin}, p.pooled.width, p.sampling_ratio};
    down = {roi.box.y2 * scale, {turn.sin, turn.cos}, p.pooled.height, p.sampling_ratio};
    const bool overflowed = !((centre.x - centre.x) + (centre.y - centre.y) +
                                  (down.start - down.start) + (across.start - across.start) ==
                              0);
    if (!roi.valid || overflowed || down.grid == 0 || across.grid == 0) down.grid = across.grid = 0;
    share = 1 / (static_cast<T>(down.grid) * static_cast<T>(across.grid));
    const Box<T> map = around({0, height}, {0, width}, 1);
    down.shadow = shadow_of(map, down), across.shadow = shadow_of(map, across);
  }

  template <class V>
  RCNN_HD MapPoint<V> point(V v, V u) const {
    return {v * down.direction.x + u * across.direction.x + centre.x,
            v * down.direction.y + u * across.direction.y + centre.y};
  }

  template <class V>
  RCNN_HD auto on_map(MapPoint<V> at) const {
    return (at.x >= -1) & (at.x <= static_cast<T>(width)) & (at.y >= -1) &
           (at.y <= static_cast<T>(height));
  }

  // The rectangle that holds every pixel that is read.
  RCNN_HD Rectangle extent() const {
    if (down.grid == 0) return {};
    const T top = down.position(0, 0), bottom = down.position(down.bins - 1, down.grid - 1);
    const T left = across.position(0, 0), right = across.position(across.bins - 1, across.grid - 1);
    const MapPoint<T> a = point(top, left), b = point(top, right), c = point(bottom, left),
                      d = point(bottom, right);
    const Rectangle extent{pixels(a.y, b.y, c.y, d.y, height), pixels(a.x, b.x, c.x, d.x, width)};
    return extent.empty() ? Rectangle{} : extent;
  }

  // Relative to the centre, a box that holds every sample that reads these pixels.
  RCNN_HD Box<T> reach(Range rows, Range columns) const {
    const T far = std::fabs(centre.x) + std::fabs(centre.y) + static_cast<T>(height + width);
    return around(rows, columns, far * (8 * std::numeric_limits<T>::epsilon()));
  }

  static RCNN_HD Interval<T> shadow_of(const Box<T>& box, const LatticeAxis<T>& axis) {
    const Interval<T> x = scaled({box.x1, box.x2}, axis.direction.x),
                      y = scaled({box.y1, box.y2}, axis.direction.y);
    return {x.low + y.low, x.high + y.high};
  }

  // Where along `axis` a strip that covers `strip` of the other axis meets the box and the map.
  static RCNN_HD Interval<T> crossing(const Box<T>& box, const LatticeAxis<T>& axis,
                                      const LatticeAxis<T>& other, Interval<T> strip) {
    Interval<T> span = axis.shadow;
    const auto limit = [&](T low, T high, T own, T others) {
      if (std::fabs(own) < T{0x1p-10}) return;  // nearly parallel, so little would be cut off
      const Interval<T> swept = scaled(strip, others);
      span = span.within(scaled({low - swept.high, high - swept.low}, 1 / own));
    };
    limit(box.x1, box.x2, axis.direction.x, other.direction.x);
    limit(box.y1, box.y2, axis.direction.y, other.direction.y);
    return span;
  }

 private:
  RCNN_HD Box<T> around(Range rows, Range columns, T margin) const {
    return {static_cast<T>(columns.begin - 1) - margin - centre.x,
            static_cast<T>(rows.begin - 1) - margin - centre.y,
            static_cast<T>(columns.end) + margin - centre.x,
            static_cast<T>(rows.end) + margin - centre.y};
  }

  static RCNN_HD Interval<T> scaled(Interval<T> span, T factor) {
    const T a = span.low * factor, b = span.high * factor;
    return {lesser(a, b), greater(a, b)};
  }

  static RCNN_HD Range pixels(T a, T b, T c, T d, int size) {
    const T low = lesser(lesser(a, b), lesser(c, d)), high = greater(greater(a, b), greater(c, d));
    if (!(high >= -1 && low <= static_cast<T>(size))) return {0, 0};
    return {sample_at(low, size).pixel, sample_at(high, size).end()};
  }
};

}  // namespace rcnn
