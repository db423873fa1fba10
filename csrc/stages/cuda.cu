// Both stages on CUDA. One launch decodes the candidates: a block for each tile of anchors, once
// the radix select has found the cuts, or for a few rows of class scores. NMS follows, and one
// launch writes the outputs. No launch depends on the data. Bound by launch latency and by the NMS.
#include "stages/cuda_top.h"

namespace rcnn {
namespace {

constexpr int kThreads = 256;
constexpr int kMostRows = kThreads / kSoftmaxSums;  // of class scores, in a block
constexpr int kDecodeBlocks = 2;  // on an SM; aiming for more would spill registers

template <class T>
__global__ void __launch_bounds__(kTopThreads, kDecodeBlocks)
    decode_best_anchors(ProposalParams p, Selection s, Candidates<T> to) {
  __shared__ int anchors[kTopTile];
  const TopTile tile(p, s);
  const Chosen chosen = choose(p, s, tile, anchors);
  const RpnLevel& level = p.levels[tile.level];
  const BoxMaker<T> maker(p, tile.image);
  for (int i = threadIdx.x; i < chosen.count; i += kTopThreads) {
    const AnchorPlace at = level.place(anchors[i]);
    const T logit = level.logits.pixel(tile.image, at.y, at.x).at<T>(0, at.shape);
    const Box<T> box =
        maker.box(level.deltas.pixel(tile.image, at.y, at.x).box<T>(0, int64_t{4} * at.shape),
                  p.anchors.box<T>(level.first_anchor + anchors[i]));
    const T score = sigmoid(logit);
    const int64_t slot = tile.image * to.slots + level.first_slot + chosen.first + i;
    to.boxes[slot] = {{box}};
    to.ranks[slot] = maker.screen(box, proposal_rank(logit, score, T(p.score_threshold)));
    to.scores[slot] = score;
    to.groups[slot] = tile.level;
  }
}

// A row's softmax is exp(logit - most) / sum.
template <class T>
struct RowTotals {
  T most, sum;
};

// Half a warp works on a row. All lanes call this together.
template <class T>
__device__ RowTotals<T> total_row(const Matrix& logits, int row, int classes) {
  const int first = threadIdx.x % kSoftmaxSums;
  T most = kDropped<T>, sum = 0;
  for (int k = first; k < classes; k += kSoftmaxSums) most = greater(most, logits.at<T>(row, k));
  for (int step = kSoftmaxSums / 2; step > 0; step /= 2) {
    most = greater(most, __shfl_xor_sync(kFullWarp, most, step));
  }
  for (int k = first; k < classes; k += kSoftmaxSums) {
    sum += portable_exp(logits.at<T>(row, k) - most);
  }
  for (int step = kSoftmaxSums / 2; step > 0; step /= 2) {
    sum += __shfl_xor_sync(kFullWarp, sum, step);
  }
  return {most, sum};
}

// Every score but the background's has a slot. A block owns `block_rows` rows of one image.
template <class T>
__global__ void __launch_bounds__(kThreads)
    decode_confident(DetectionParams p, int block_rows, Candidates<T> to) {
  __shared__ RowTotals<T> totals[kMostRows];
  const int blocks = ceil_div(p.rows, block_rows), labels = p.classes - 1;
  const int image = blockIdx.x / blocks, first = blockIdx.x % blocks * block_rows;
  const int rows = lesser(block_rows, p.rows - first), real_rows = p.real_rows(image);
  const Matrix scores = p.class_scores.of(image);
  if (p.from_logits && threadIdx.x < round_up(rows * kSoftmaxSums, kWarp)) {
    const int own = threadIdx.x / kSoftmaxSums;
    const RowTotals<T> total = total_row<T>(scores, first + lesser(own, rows - 1), p.classes);
    if (threadIdx.x % kSoftmaxSums == 0) totals[own] = total;
  }
  const BoxMaker<T> maker(p, image);
  __syncthreads();
  for (int i = threadIdx.x; i < rows * labels; i += kThreads) {
    const int own = i / labels, row = first + own, label = 1 + i % labels;
    const int64_t slot = image * to.slots + first * labels + i;
    T score = scores.at<T>(row, label), rank = kDropped<T>;
    if (p.from_logits) score = portable_exp(score - totals[own].most) / totals[own].sum;
    if (score > T(p.score_threshold) && row < real_rows) {
      const Box<T> box = maker.box(p.deltas.of(image).box<T>(row, int64_t{4} * label),
                                   p.proposals.of(image).box<T>(row));
      to.boxes[slot] = {{box}};
      to.groups[slot] = label;
      rank = maker.screen(box, score);
    }
    to.ranks[slot] = rank;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) write_outputs(StageParams p, Candidates<T> from) {
  const int64_t i = global_thread();
  if (i < p.images * p.cap) from.write_output(p, i / p.cap, i % p.cap);
}

template <class T>
void suppress_and_write(const StageParams& p, const Candidates<T>& candidates, Context& ctx) {
  candidates.suppress(p, ctx);
  launch(ctx, write_outputs<T>, blocks_for(p.images * p.cap, kThreads), kThreads, 0, p, candidates);
}

}  // namespace

void run(const ProposalParams& p, Context& ctx) {
  const Selection selection = count_digits(p, ctx);
  with_compute_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Candidates<T> candidates(p, p.slots, true, ctx);
    launch(ctx, decode_best_anchors<T>, blocks_for(p.images * selection.tiles, 1), kTopThreads, 0,
           p, selection, candidates);
    suppress_and_write(p, candidates, ctx);
  });
}

void run(const DetectionParams& p, Context& ctx) {
  with_compute_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Candidates<T> candidates(p, p.rows * (p.classes - 1), false, ctx);
    if (candidates.slots > 0) {
      const int block_rows = std::clamp(kThreads / (p.classes - 1), 1, kMostRows);
      launch(ctx, decode_confident<T>, blocks_for(p.images * ceil_div(p.rows, block_rows), 1),
             kThreads, 0, p, block_rows, candidates);
    }
    suppress_and_write(p, candidates, ctx);
  });
}

}  // namespace rcnn
