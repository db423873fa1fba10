// Decides the ranked boxes in one launch. A block draws a ticket for the next tile of 32 ranks, its
// rows. It compares them with the kept list, and with the recent tiles: one for each of the image's
// blocks, which may still be working on them. It then polls those tiles' verdicts, and publishes a
// row's as soon as every better box that overlaps the row has one. So the waits add up along the
// longest chain of overlapping boxes, which is short as a rule, and not along the tiles.
//
// A block waits only for earlier tickets, whose blocks are already running, so no order of blocks
// can deadlock. Bound by the latency of L2 up to a few thousand boxes, then by the comparisons.
#pragma once

#include <cuda/atomic>

#include "nms/cuda_tile.h"

namespace rcnn {
namespace {

// An IoU in float64 needs more registers than each of 1,024 threads can have.
template <class Overlap>
constexpr int kDecideThreads = std::is_same_v<typename Overlap::Scalar, float> ? 1024 : 512;

// For what other blocks read or write while this one runs.
template <class T>
using Atomic = cuda::atomic_ref<T, cuda::thread_scope_device>;

__device__ Verdicts verdicts_of(TileState& state) {
  return bit_cast<Verdicts>(
      Atomic<unsigned long long>(state.verdicts).load(cuda::memory_order_relaxed));
}

// A block's tile, in shared memory. The sets have a bit for each row.
template <class Overlap>
struct Tile {
  Rows<Overlap> rows;
  int indices[kWarp];
  unsigned rivals[kWarp];  // the tile's better rows that overlap each row
  unsigned suppressed;     // by a kept box of an earlier tile
  unsigned waiting;        // for the verdict on a box of an earlier tile
  int number;
  int listed;       // the boxes kept before the recent tiles
  int kept_lately;  // by those of the recent tiles that are wholly decided

  // The rows that no warp has suppressed yet. The atomic serves as a load, and all lanes get one
  // value, so that they leave a loop together.
  __device__ unsigned open() {
    return ~__shfl_sync(kFullWarp, threadIdx.x % kWarp == 0 ? atomicOr(&suppressed, 0u) : 0, 0);
  }

  __device__ void suppress(unsigned hits) {
    if (hits) atomicOr(&suppressed, hits);
  }
};

// One warp's share of the recent tiles: those that may be undecided. Lane k watches the k-th.
class Watch {
 public:
  __device__ Watch(TileState* watched) : watched_(watched) {
    if (watched) seen_.suppressed = 0;
  }

  __device__ bool is_over() const { return !seen_.undecided(); }

  __device__ bool is_suppressed(int k) const {
    return __shfl_sync(kFullWarp, seen_.suppressed, k) >> threadIdx.x % kWarp & 1;
  }

  // Notes the rows that this lane's box of the k-th tile suppresses if it is kept.
  __device__ void note(int k, unsigned hits) {
    hits_of(k) = hits;
    if (__any_sync(kFullWarp, hits)) pending_ |= 1u << k;
  }

  // Acts on the latest verdicts, and returns the rows that wait for one of this lane's boxes.
  template <class Overlap>
  __device__ unsigned poll(Tile<Overlap>& tile) {
    if (!is_over()) {
      seen_ = verdicts_of(*watched_);
      if (is_over() && seen_.kept) atomicAdd(&tile.kept_lately, __popc(seen_.kept));
    }
    const unsigned own = 1u << threadIdx.x % kWarp;
    unsigned beaten = 0, waiting = 0;
    for (unsigned left = pending_; left; left &= left - 1) {
      const int k = __ffs(left) - 1;
      const unsigned hits = hits_of(k), undecided = __shfl_sync(kFullWarp, seen_.undecided(), k);
      if (__shfl_sync(kFullWarp, seen_.kept, k) & own) beaten |= hits;
      if (undecided & own) waiting |= hits;
      if (!undecided) pending_ ^= 1u << k;
    }
    tile.suppress(beaten);
    return waiting;
  }

 private:
  static __device__ unsigned& hits_of(int k) {
    return dynamic_shared<unsigned>()[k * blockDim.x + threadIdx.x];
  }

  TileState* watched_;
  Verdicts seen_{0, kFullWarp};
  unsigned pending_ = 0;  // the tiles with hits that have not all been acted on
};

// Waits until the tiles before `end` are in the kept list, and sets `tile.listed`. Tile j is added
// only after all tiles up to j - recent - 1, so waiting for the last `recent` + 1 covers them all.
template <class Overlap>
__device__ void await_kept_list(TileState* states, int end, int recent, Tile<Overlap>& tile) {
  for (int back = blockDim.x - 1 - threadIdx.x; back <= recent && back < end; back += blockDim.x) {
    int kept;
    const Atomic<int> so_far(states[end - 1 - back].kept_so_far);
    while ((kept = so_far.load(cuda::memory_order_acquire)) < 0) {
    }
    if (back == 0) tile.listed = kept;
  }
  if (end == 0 && threadIdx.x == 0) tile.listed = 0;
}

// Each warp takes its share of the kept list, of the recent tiles from `first` on, and of the
// tile itself. Once the cap is reached the rows no longer matter, and count as suppressed.
template <class Overlap>
__device__ __forceinline__ void compare(const Ranking<Overlap>& ranking, const ImageState& image,
                                        int first, Tile<Overlap>& tile, Watch& watch) {
  const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  const int listed = tile.listed < ranking.cap ? tile.listed : 0;
  for (int i = image.screened + threadIdx.x; i - lane < listed; i += blockDim.x) {
    const Entry column(ranking, ranking.count + lesser(i, listed - 1));
    const unsigned open = tile.open();
    if (!open) return;
    tile.suppress(tile.rows.hit_by(ranking.overlap, column, open, kFullWarp));
  }
  for (int other = first + threadIdx.x / kWarp, k = 0; other <= tile.number; other += warps, ++k) {
    const Entry column(ranking, lesser(other * kWarp + lane, image.ranked - 1));
    const bool is_past_cap =
        threadIdx.x == 0 &&
        Atomic<int>(ranking.state->tickets).load(cuda::memory_order_relaxed) >= kCapReached;
    watch.poll(tile);
    if (is_past_cap) tile.suppress(kFullWarp);
    const unsigned open = tile.open();
    if (!open) return;
    const bool is_own = other == tile.number;
    const bool is_out = is_own ? !(open >> lane & 1) : watch.is_suppressed(k);
    const unsigned wanted = is_out ? 0 : is_own ? low_bits(lane) : kFullWarp;
    const unsigned hits = tile.rows.hit_by(ranking.overlap, column, open, wanted);
    if (is_own) {
      tile.rivals[lane] = hits;
    } else {
      watch.note(k, hits);
    }
  }
}

// One warp adds all the verdicts that follow from those so far.
__device__ Verdicts deduce(Verdicts known, unsigned rivals, bool waits) {
  for (;;) {
    const unsigned undecided = known.undecided();
    known.kept |= __ballot_sync(kFullWarp, !waits && !(rivals & ~known.suppressed)) & undecided;
    known.suppressed |= __ballot_sync(kFullWarp, rivals & known.kept) & undecided;
    if (known.undecided() == undecided || !known.undecided()) return known;
  }
}

// Returns, in the first warp, the rows that are kept. By then all earlier tiles are decided.
template <class Overlap>
__device__ unsigned settle(Tile<Overlap>& tile, Watch& watch, TileState& state) {
  Verdicts own{};
  for (bool is_over = false; !is_over;) {
    if (const unsigned waiting = watch.poll(tile)) atomicOr(&tile.waiting, waiting);
    is_over = __syncthreads_and(watch.is_over());
    if (threadIdx.x < kWarp && own.undecided()) {
      const unsigned undecided = own.undecided();
      own.suppressed |= tile.suppressed & undecided;
      own = deduce(own, tile.rivals[threadIdx.x], tile.waiting >> threadIdx.x & 1);
      if (threadIdx.x == 0 && own.undecided() != undecided) {
        Atomic<unsigned long long>(state.verdicts)
            .store(bit_cast<unsigned long long>(own), cuda::memory_order_relaxed);
      }
      __syncwarp();
      if (threadIdx.x == 0) tile.waiting = 0;
    }
    __syncthreads();
  }
  return own.kept;
}

// One warp adds the tile's kept rows to the output and to the kept list.
template <class Overlap>
__device__ void append(const NmsParams& p, const Ranking<Overlap>& ranking,
                       const Tile<Overlap>& tile, unsigned kept, bool is_last) {
  const int64_t image = blockIdx.x;
  const int lane = threadIdx.x, before = tile.listed + tile.kept_lately;
  const int place = before + __popc(kept & low_bits(lane)), after = before + __popc(kept);
  if ((kept >> lane & 1) && place < ranking.cap) {
    p.indices[image * p.cap + place] = tile.indices[lane];
    ranking.shapes[ranking.count + place] = tile.rows.shapes[lane];
    if (ranking.classes) ranking.classes[ranking.count + place] = tile.rows.labels[lane];
  }
  __syncwarp();
  if (lane > 0) return;
  if (before < ranking.cap && (is_last || after >= ranking.cap)) {
    p.counts[image] = lesser(after, ranking.cap);
    if (after >= ranking.cap) atomicMax(&ranking.state->tickets, kCapReached);
  }
  Atomic<int>(ranking.tiles[tile.number].kept_so_far).store(after, cuda::memory_order_release);
}

// The grid is images x the blocks that work on each. It takes the tiles up to `end`. Each block of
// an earlier launch has drawn one ticket too many, and `spent` counts those.
template <class Overlap>
__global__ void __launch_bounds__(kDecideThreads<Overlap>, 1)
    decide_tiles(NmsParams p, Ranking<Overlap> batch, int end, int spent) {
  __shared__ Tile<Overlap> tile;
  __shared__ int ticket;
  const Ranking<Overlap> ranking = batch.of_image(blockIdx.x);
  const ImageState image{ranking.state->ranked, ranking.state->screened};
  const int tiles = ceil_div(image.ranked, kWarp), recent = gridDim.y;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  for (;;) {
    if (threadIdx.x == blockDim.x - 1) ticket = atomicAdd(&ranking.state->tickets, 1) - spent;
    __syncthreads();
    const int number = ticket, first = greater(number - recent, 0);
    if (number >= lesser(end, tiles)) return;
    if (warp == 0) {
      const int rank = lesser(number * kWarp + lane, image.ranked - 1);
      const auto screened = verdicts_of(ranking.tiles[number]);
      const Entry row(ranking, rank);
      tile.indices[lane] = ranking.indices[rank];
      tile.rows.set(ranking.overlap, lane, row);
      tile.rivals[lane] = 0;
      if (lane == 0) {
        tile.suppressed = screened.suppressed | ~low_bits(image.ranked - number * kWarp);
        tile.number = number, tile.waiting = 0, tile.kept_lately = 0;
      }
    }
    await_kept_list(ranking.tiles, first, recent, tile);
    __syncthreads();

    const int watched = first + warp + lane * warps;
    Watch watch(watched < number ? ranking.tiles + watched : nullptr);
    compare(ranking, image, first, tile, watch);
    const unsigned kept = settle(tile, watch, ranking.tiles[number]);
    if (warp == 0) append(p, ranking, tile, kept, number == tiles - 1);
  }
}

}  // namespace
}  // namespace rcnn
