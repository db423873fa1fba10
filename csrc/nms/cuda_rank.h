// What NMS holds on the card: each image's boxes in score order, with those that take no part left
// out, the boxes kept so far, and what has been decided about each tile of 32 ranks.
#pragma once

#include "nms/cuda_sort.h"
#include "nms/nms.h"

namespace rcnn {
namespace {

// A bit for each of a tile's boxes. Bits are only ever set, and a box with neither is undecided.
struct Verdicts {
  unsigned kept, suppressed;

  __device__ unsigned undecided() const { return ~(kept | suppressed); }
};

// Blocks poll these, so they are spread over L2.
struct alignas(64) TileState {
  unsigned long long verdicts;  // in one word, so that one access moves them
  int kept_so_far;  // by this tile and the earlier ones; -1 until its own are in the kept list
};

struct ImageState {
  int ranked;    // the boxes that take part
  int screened;  // the first kept boxes, which have already met the boxes of this window
  int tickets;   // the next tile to hand out
};

constexpr int kCapReached = 1 << 30;  // as `tickets`, which then is past every tile

template <class Overlap>
struct Ranking {
  using Shape = Pack<typename Overlap::Shape, 1>;

  Overlap overlap;
  int count, cap;     // N, and a cap that is at most N
  Shape* shapes;      // [B, N + cap]: in rank order, then the kept list
  int64_t* classes;   // the same, or null for one class
  int* indices;       // [B, N]
  TileState* tiles;   // [B, N / 32]
  ImageState* state;  // [B]

  Ranking(const Overlap& test, const NmsParams& p, Context& ctx)
      : overlap(test),
        count(static_cast<int>(p.count)),
        cap(static_cast<int>(std::min(p.cap, p.count))),
        shapes(ctx.scratch<Shape>(p.images * (p.count + cap))),
        classes(p.classes.data ? ctx.scratch<int64_t>(p.images * (p.count + cap)) : nullptr),
        indices(ctx.scratch<int>(p.images * count)),
        tiles(ctx.scratch<TileState>(p.images * tile_count())),
        state(ctx.scratch<ImageState>(p.images)) {}

  RCNN_HD int tile_count() const { return ceil_div(count, kWarp); }

  __device__ Ranking of_image(int64_t image) const {
    Ranking own = *this;
    own.shapes += image * count + image * cap;
    if (classes) own.classes += image * count + image * cap;
    own.indices += image * count;
    own.tiles += image * tile_count();
    own.state += image;
    return own;
  }
};

// The Order that fills a Ranking. It also resets its states and pads the output.
template <class Overlap>
struct ByScore {
  NmsParams p;
  Ranking<Overlap> batch;

  __device__ void prepare(int image, int thread, int threads) const {
    const Ranking<Overlap> ranking = batch.of_image(image);
    for (int64_t i = thread; i < p.cap; i += threads) p.indices[image * p.cap + i] = -1;
    if (thread < ranking.tile_count()) {
      ranking.tiles[thread].verdicts = 0, ranking.tiles[thread].kept_so_far = -1;
    }
  }

  __device__ bool key(int image, int index, int64_t& key) const {
    key = sort_key(p.scores, image, index);
    return p.taking_part.holds(key);
  }

  __device__ void put(int image, int rank, int index) const {
    const Ranking<Overlap> ranking = batch.of_image(image);
    const int64_t label = ranking.classes ? sort_key(p.classes, image, index) : 0;
    ranking.shapes[rank] = {{ranking.overlap.read(p.boxes_of(image), index)}};
    if (ranking.classes) ranking.classes[rank] = label;
    ranking.indices[rank] = index;
  }

  __device__ void set_length(int image, int ranked) const {
    batch.state[image] = {ranked, 0, 0};
    if (ranked == 0) p.counts[image] = 0;
  }
};

}  // namespace
}  // namespace rcnn
