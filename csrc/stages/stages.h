// A two-stage detector's box selection. Both stages pick candidates by score, decode and clip only
// those, run NMS on them, and copy the kept ones to outputs of a fixed shape.
#pragma once

#include "box_coder/box_coder.h"
#include "nms/nms.h"

namespace rcnn {

constexpr int kMaxRpnLevels = 16;  // their descriptions travel in a CUDA kernel's arguments

struct StageParams {
  DType dtype;         // f32 or f64: of the arithmetic, the boxes and the scores
  int64_t images;      // B
  int64_t cap;         // the most boxes that an image keeps
  Matrix image_sizes;  // [B, 2] heights and widths
  Coding coding;
  double score_threshold, iou_threshold, min_size;
  void* boxes;      // [B, cap, 4]
  void* scores;     // [B, cap]
  int64_t* labels;  // [B, cap], or null
  int64_t* counts;  // [B]
};

// A matrix for each image.
struct StageBatch {
  Matrix first;
  int64_t image_stride;

  RCNN_HD Matrix of(int64_t image) const { return first.advanced(image * image_stride); }
};

// A [B, C, H, W] output of an RPN's head.
struct HeadMap {
  StageBatch planes;  // [H, W] of channel 0
  int64_t channel_stride;

  // One pixel's channels as a row.
  RCNN_HD Matrix pixel(int64_t image, int y, int x) const {
    const Matrix& m = planes.first;
    return Matrix{m.data, 0, channel_stride, m.dtype}.advanced(
        image * planes.image_stride + y * m.row_stride + x * m.column_stride);
  }
};

struct AnchorPlace {
  int y, x, shape;
};

// Its anchors are numbered in (y, x, shape) order.
struct RpnLevel {
  HeadMap logits, deltas;
  int width, shapes;             // W and A
  int anchors, wanted;           // how many it has, and how many of them become candidates
  int first_anchor, first_slot;  // the sums of those two over the levels before it

  RCNN_HD AnchorPlace place(unsigned anchor) const {
    const unsigned pixel = anchor / shapes, y = pixel / width;
    return {int(y), int(pixel - y * width), int(anchor - pixel * shapes)};
  }
};

struct ProposalParams : StageParams {
  int level_count;  // of those that give a candidate
  int slots;        // an image's candidates
  Matrix anchors;   // [N, 4]
  RpnLevel levels[kMaxRpnLevels];
};

// A softmax adds class k to sum k % 16, then the sums that are 8 apart, then 4, 2 and 1. With one
// order everywhere, it has the same bits everywhere.
constexpr int kSoftmaxSums = 16;

struct DetectionParams : StageParams {
  bool from_logits;         // the scores are yet to go through a softmax
  int rows, classes;        // R and K
  StageBatch class_scores;  // [R, K]
  StageBatch deltas;        // [R, 4K]
  StageBatch proposals;     // [R, 4]
  Matrix row_counts;        // [B], or null data

  // The rows whose index is below the image's count, whatever that is.
  RCNN_HD int real_rows(int64_t image) const {
    if (!row_counts.data) return rows;
    const double count = row_counts.at<double>(image);
    return count > 0 ? static_cast<int>(ceil(lesser<double>(count, rows))) : 0;
  }
};

void run(const ProposalParams&, Context&);
void run(const DetectionParams&, Context&);

// The rank of a candidate that takes no part in NMS.
template <class T>
inline constexpr T kDropped = -std::numeric_limits<T>::infinity();

template <class V>
RCNN_HD V sigmoid(V logit) {
  return 1 / (1 + portable_exp(-logit));
}

// The rank of an anchor with this logit and sigmoid. Logits order what the sigmoid saturates.
template <class V, class T>
RCNN_HD V proposal_rank(V logit, V score, T threshold) {
  return score >= threshold ? logit : splat<V>(kDropped<T>);
}

// Makes one image's boxes.
template <class T>
class BoxMaker {
 public:
  RCNN_HD BoxMaker(const StageParams& p, int64_t image)
      : coder_(p.coding),
        height_(p.image_sizes.at<T>(image, 0)),
        width_(p.image_sizes.at<T>(image, 1)),
        min_size_(height_ == height_ && width_ == width_ ? T(p.min_size) : T(NAN)) {}

  // Decoded and clipped. A NaN stays.
  template <class V>
  RCNN_HD Box<V> box(const Box<V>& delta, const Box<V>& reference) const {
    const Box<V> b = coder_.decode(delta, reference);
    return {clip(b.x1, width_), clip(b.y1, height_), clip(b.x2, width_), clip(b.y2, height_)};
  }

  // Drops a box that is too small or NaN.
  template <class V>
  RCNN_HD V screen(const Box<V>& b, V rank) const {
    return (b.x2 - b.x1 >= min_size_) & (b.y2 - b.y1 >= min_size_) ? rank : splat<V>(kDropped<T>);
  }

 private:
  template <class V>
  static RCNN_HD V clip(V value, T limit) {
    return lesser(splat<V>(limit), greater(V{}, value));
  }

  BoxCoder<T> coder_;
  T height_, width_, min_size_;
};

// What goes into NMS, as [B, slots] arrays, and what comes out. The earlier slot wins a tie.
template <class T>
struct Candidates {
  using StoredBox = Pack<Box<T>, 1>;

  int64_t slots, cap;
  StoredBox* boxes;  // needed only where the rank is not kDropped
  T* ranks;
  T* scores;        // the ranks themselves, unless those are logits
  int64_t* groups;  // levels or classes; needed only where the boxes are
  int64_t* kept;    // [B, cap] slots

  Candidates(const StageParams& p, int64_t slots_an_image, bool ranks_are_logits, Context& ctx)
      : slots(slots_an_image),
        cap(std::min(p.cap, slots)),
        boxes(ctx.scratch<StoredBox>(p.images * slots)),
        ranks(ctx.scratch<T>(p.images * slots * (ranks_are_logits ? 2 : 1))),
        scores(ranks_are_logits ? ranks + p.images * slots : ranks),
        groups(ctx.scratch<int64_t>(p.images * (slots + cap))),
        kept(groups + p.images * slots) {}

  // Sets `kept` and the stage's counts.
  void suppress(const StageParams& p, Context& ctx) const {
    NmsParams nms{};
    nms.images = p.images;
    nms.count = slots;
    nms.cap = cap;
    nms.boxes = {boxes, 4, 1, p.dtype};
    nms.image_stride = 4 * slots;
    nms.scores = {ranks, slots, 1, p.dtype};
    nms.classes = {groups, slots, 1, DType::i64};
    nms.iou_threshold = p.iou_threshold;
    nms.taking_part = scores_above(kDropped<T>, p.dtype);
    nms.indices = kept;
    nms.counts = p.counts;
    run(nms, ctx);
  }

  // Writes one place of the outputs: a kept box, or zeros past the last.
  RCNN_HD void write_output(const StageParams& p, int64_t image, int64_t place) const {
    const bool real = place < p.counts[image];
    const int64_t from = real ? image * slots + kept[image * cap + place] : 0;
    const int64_t to = image * p.cap + place;
    StoredBox box{};
    if (real) box = boxes[from];
    static_cast<StoredBox*>(p.boxes)[to] = box;
    static_cast<T*>(p.scores)[to] = real ? scores[from] : 0;
    if (p.labels) p.labels[to] = real ? groups[from] : 0;
  }
};

}  // namespace rcnn
