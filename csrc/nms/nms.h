// Greedy non-maximum suppression of a batch: in descending score order, a box is kept unless a kept
// box of its class overlaps it by more than the threshold.
#pragma once

#include <cmath>
#include <limits>

#include "common/context.h"
#include "common/matrix.h"

namespace rcnn {

constexpr int64_t kMaxNmsBoxes = int64_t{1} << 30;  // in a batch; kernels count them in 32 bits

// The sort keys, both ends included, of the scores that take part.
struct KeyRange {
  int64_t first = std::numeric_limits<int64_t>::min();
  int64_t last = std::numeric_limits<int64_t>::max();

  bool holds_all() const { return first == KeyRange{}.first && last == KeyRange{}.last; }
  RCNN_HD bool holds(int64_t key) const { return (first <= key) & (key <= last); }
};

struct NmsParams {
  int64_t images;        // B
  int64_t count;         // N
  int64_t cap;           // the most boxes that an image keeps
  Matrix boxes;          // [N, 4] of the first image; read only where the score takes part
  int64_t image_stride;  // of the boxes, in elements
  bool rotated;          // the boxes are [N, 5], as cxcywhr
  Matrix scores;         // [B, N]
  Matrix classes;        // [B, N], or null data for one class
  double iou_threshold;  // not negative
  KeyRange taking_part;  // every score by default; see `scores_above`
  int64_t* indices;      // [B, cap], padded with -1
  int64_t* counts;       // [B]
  // If not null, the count goes here, at the price of a sync on CUDA, and `counts` may stay
  // unwritten. For a single image whose cap is above 0.
  int64_t* host_count;

  RCNN_HD Matrix boxes_of(int64_t image) const { return boxes.advanced(image * image_stride); }
};

void run(const NmsParams&, Context&);

// Keys ascend as values descend. Zeros of either sign share a key, and every NaN has the first.
template <class T>
RCNN_HD auto sort_key(T value) {
  using Key = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Key>(~value);
  } else {
    // In integers throughout: a compiler will not vectorise a choice between float operations.
    const Key bits = bit_cast<Key>(value), magnitude = bits & std::numeric_limits<Key>::max();
    const Key key = bits < 0 ? magnitude : -magnitude;
    const bool is_nan = magnitude > bit_cast<Key>(std::numeric_limits<T>::infinity());
    return is_nan ? std::numeric_limits<Key>::min() : key;
  }
}

// Whether a dtype's keys fit in 32 bits.
RCNN_HD constexpr bool has_short_keys(DType dtype) { return dtype <= DType::f32; }

// Two values of one matrix have equal keys only if they are equal, so classes use these keys too.
RCNN_HD int64_t sort_key(const Matrix& values, int64_t row, int64_t column) {
  if (has_short_keys(values.dtype)) return sort_key(values.at<float>(row, column));
  if (values.dtype == DType::f64) return sort_key(values.at<double>(row, column));
  return sort_key(values.at<int64_t>(row, column));
}

// The scores for which `score > threshold` holds. As in torch, the threshold is first rounded to a
// floating dtype, and a NaN score is above nothing.
inline KeyRange scores_above(double threshold, DType dtype) {
  KeyRange range;
  if (is_floating(dtype)) {
    with_floating_type(dtype, [&](auto stored) {
      using T = Compute<decltype(stored)>;
      range = {sort_key(std::numeric_limits<T>::infinity()),
               sort_key(widen<T>(narrow<decltype(stored)>(threshold))) - int64_t{1}};
    });
  } else if (threshold >= 0x1p63) {
    range = {1, 0};
  } else if (threshold >= -0x1p63) {
    range.last = sort_key(static_cast<int64_t>(std::floor(threshold))) - 1;
  }
  return range;
}

}  // namespace rcnn
