// The rounds of Soft-NMS, run by one block. A round finds about the 32 best boxes, the candidates,
// and a bound on all the others. One warp runs plain Soft-NMS on the candidates for as long as the
// best of them beats that bound, so the order is the sequential one. Then the block decays the
// boxes that the selected ones touch. Bound by the latency of a round.
#pragma once

#include "nms/nms.h"
#include "soft_nms/cuda_standing.h"

namespace rcnn {
namespace {

// float64 needs the registers that half as many threads leave it.
template <class T>
constexpr int kSelectThreads = 1024 * sizeof(float) / sizeof(T);
template <class T>
constexpr int kSelectWarps = kSelectThreads<T> / kWarp;

// The candidates are drawn from each warp's best three boxes. With two, some warp's third best
// would often be among the block's best 20, and end the round early.
constexpr int kProposals = 3 * kWarp;

// In a larger group a thread keeps the best boxes of one tile, which is read again only if it
// changes. In a smaller one there would be too few tiles to draw 32 candidates from.
constexpr int kMostRescanned = 8192;

// The boxes in the order of their slots.
template <class T>
struct Slots {
  Pack<Box<T>, 1>* boxes;
  T* scores;
  int* indices;
  int64_t* classes;  // null for one class
};

// What a block keeps in shared memory.
template <class T>
struct Round {
  Pack<Box<T>, 1> tile_bounds[kSelectThreads<T>];
  Standing<T> proposals[kProposals];
  Standing<T> unproposed[kSelectWarps<T>];  // each warp's best box that it did not propose

  // The candidates, best first, and then the best proposal that is not one.
  Pack<Box<T>, 1> boxes[kWarp + 1];
  int64_t classes[kWarp + 1];
  Standing<T> standings[kWarp + 1];
  int slots[kWarp + 1];
  T weights[kWarp][kWarp];  // by which one candidate decays another

  // The candidates that were selected, in order.
  Pack<Box<T>, 1> selected_boxes[kWarp];
  int64_t selected_classes[kWarp];
  int selected_slots[kWarp];
  int selected;
};

// A group's slots are cut into tiles, which go to the warps in turn. Neighbouring slots hold
// neighbouring boxes, so a selected box touches few tiles.
template <class T>
struct Group {
  Slots<T> slots;
  Round<T>& round;
  int begin, end;
  int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  // A slot for each lane; fewer if warps would be idle, more if the bounds would not fit.
  int tile_size = lesser(ceil_div(end - begin, kSelectWarps<T>),
                         kWarp* ceil_div(end - begin, kWarp* kSelectThreads<T>));

  // Calls `body(bounds, first slot, last slot + 1)` for this warp's tiles.
  template <class F>
  __device__ void for_each_tile(F body) const {
    for (int tile = warp, first; (first = begin + tile * tile_size) < end;
         tile += kSelectWarps<T>) {
      body(round.tile_bounds[tile], first, lesser(first + tile_size, end));
    }
  }

  // Fills the slots with the boxes `index_of(slot)`.
  template <class F>
  __device__ void load(const SoftNmsParams& p, const Decay<T>& decay, F index_of) const {
    for_each_tile([&](Pack<Box<T>, 1>& bounds, int first, int last) {
      Box<T> hull = empty_bounds<T>();
#pragma unroll 1
      for (int slot = first + lane; slot < last; slot += kWarp) {
        const int index = index_of(slot);
        const Box<T> box = p.boxes.box<T>(index);
        slots.scores[slot] = decay.initial(p.scores.at<T>(index));
        slots.boxes[slot] = {{box}}, slots.indices[slot] = index;
        if (slots.classes) slots.classes[slot] = sort_key(p.classes, index, 0);
        hull = grown(hull, box);
      }
      for (int step = kWarp / 2; step > 0; step /= 2) {
        const auto other = [=](T value) { return __shfl_xor_sync(kFullWarp, value, step); };
        hull = grown(hull, {other(hull.x1), other(hull.y1), other(hull.x2), other(hull.y2)});
      }
      if (lane == 0) bounds = {{hull}};
    });
    __syncwarp();
  }

  // A slot's score after the decays of the selected boxes in `near`. Finding those that touch it
  // first lets each lane weigh its own, with none waiting for another's.
  __device__ T lowered(const Decay<T>& decay, int slot, T score, unsigned near) const {
    const Pack<Box<T>, 1> own = slots.boxes[slot];
    const int64_t label = slots.classes ? slots.classes[slot] : 0;
    unsigned touching = near;
    while (near) {
      const int rank = kWarp - 1 - __clz(near);
      const Pack<Box<T>, 1> box = round.selected_boxes[rank];
      const bool touches = reaches(box.at[0], own.at[0]) & (round.selected_classes[rank] == label);
      near ^= 1u << rank;
      if (!touches) touching ^= 1u << rank;
    }
    for (; touching && score > 0; touching &= touching - 1) {
      const Pack<Box<T>, 1> box = round.selected_boxes[__ffs(touching) - 1];
      score = decay.lowered(score, decay.weight(iou(box.at[0], own.at[0])));
    }
    return score;
  }

  // Applies the last round's `selected` boxes, and brings this thread's best boxes up to date.
  __device__ void decay_tiles(const Decay<T>& decay, int selected, Leader<T>& leader) const {
    const bool by_tile = end - begin > kMostRescanned, has_box = lane < selected;
    const Pack<Box<T>, 1> box = round.selected_boxes[lane];  // unset without `has_box`
    const int removed = has_box ? round.selected_slots[lane] : -1;
    Leader<T> found;
    int owner = 0;
    for_each_tile([&](Pack<Box<T>, 1> bounds, int first, int last) {
      const bool owns = lane == owner++;
      const unsigned near = __ballot_sync(kFullWarp, has_box & reaches(box.at[0], bounds.at[0]));
      if (by_tile && selected && !near &&
          !__any_sync(kFullWarp, first <= removed && removed < last))
        return;
#pragma unroll 1
      for (int slot = first + lane; slot < last; slot += kWarp) {
        Standing<T> own{slots.scores[slot], slots.indices[slot]};
        if (near && own.score > 0) {
          slots.scores[slot] = own.score = lowered(decay, slot, own.score, near);
        }
        found.add(own, slot);
      }
      if (!by_tile) return;
      found = found.of_warp();
      if (owns) leader = found;
      found = {};
    });
    if (!by_tile) leader = found;
  }

  // Each warp proposes its best threads' best boxes, and then ranks them among all proposals.
  __device__ void find_candidates(const Leader<T>& leader) const {
    constexpr int kEach = kProposals / kSelectWarps<T>;
    Standing<T>* const own = round.proposals + warp * kEach;
    Standing<T> offer = leader.best, rest = leader.best;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (offer.best_of_warp().index == leader.best.index) {
        own[i] = offer, offer = {kGone<T>, 0}, rest = leader.runner_up;
      }
    }
    rest = rest.best_of_warp();
    if (lane == 0) round.unproposed[warp] = rest;
    __syncthreads();
    for (int i = 0; i < kEach; ++i) {
      const Standing<T> proposal = own[i];
      int rank = 0;
#pragma unroll
      for (int first = 0; first < kProposals; first += kWarp) {
        rank += __popc(__ballot_sync(kFullWarp, round.proposals[first + lane].beats(proposal)));
      }
      if (rank > kWarp) break;
      if (proposal.index != leader.best.index) continue;
      const int slot = greater(leader.slot, begin);
      round.boxes[rank] = slots.boxes[slot];
      round.classes[rank] = slots.classes ? slots.classes[slot] : 0;
      round.standings[rank] = proposal, round.slots[rank] = slot;
    }
    __syncthreads();
  }

  // Weights are symmetric, so the last 16 warps cover all pairs: each takes those that are a given
  // number of lanes apart.
  __device__ void weigh_candidates(const Decay<T>& decay) const {
    const int apart = kSelectWarps<T> - warp, other = (lane + apart) % kWarp;
    if (apart > kWarp / 2 || (2 * apart == kWarp && lane >= apart)) return;
    const Pack<Box<T>, 1> a = round.boxes[lane], b = round.boxes[other];
    const bool touch = reaches(a.at[0], b.at[0]) & (round.classes[lane] == round.classes[other]);
    round.weights[lane][other] = round.weights[other][lane] =
        touch ? decay.weight(iou(a.at[0], b.at[0])) : 1;
  }

  // Selects up to `most` candidates, and calls `emit(rank, index, score)` for each.
  template <class Emit>
  __device__ void select_candidates(const Decay<T>& decay, int most, Emit emit) const {
    Standing<T> own, bound;
    int tag = lane;  // in the order of the indices, with the lane in its low bits
    if (warp == 0) {
      own = round.standings[lane];
      bound = round.unproposed[lane % kSelectWarps<T>].best_of_warp();
      if (round.standings[kWarp].beats(bound)) bound = round.standings[kWarp];
#pragma unroll 8
      for (int i = 0; i < kWarp; ++i) tag += round.standings[i].index < own.index ? kWarp : 0;
    }
    weigh_candidates(decay);
    __syncthreads();
    if (warp == 0) {
      // A candidate that falls behind the bound drops out, and is decayed later with all the rest.
      const auto stays = [&](T score) {
        return (score >= decay.floor) & Standing<T>{score, own.index}.beats(bound);
      };
      T score = stays(own.score) ? own.score : kGone<T>;
      int selected = 0, rank = kWarp;
      while (true) {
        const Standing<T> best = Standing<T>{score, tag}.best_of_warp();
        // The best one reads its own weight, which is unset, and then drops out.
        const T lowered = score * round.weights[static_cast<unsigned>(best.index) % kWarp][lane];
        if (best.score < 0 || selected == most) break;
        if (best.index == tag) rank = selected, own.score = score;
        score = (best.index != tag) & stays(lowered) ? lowered : kGone<T>;
        ++selected;
      }
      if (rank < selected) {
        round.selected_boxes[rank] = round.boxes[lane];
        round.selected_classes[rank] = round.classes[lane];
        round.selected_slots[rank] = round.slots[lane];
        slots.scores[round.slots[lane]] = kGone<T>;
        emit(rank, own.index, own.score);
      }
      if (lane == 0) round.selected = selected;
    }
    __syncthreads();
  }
};

// Deals neighbouring boxes to different warps: boxes that come sorted by score would otherwise have
// all their best in one warp, which proposes only three. A step coprime to `count` makes this a
// permutation, and below 37 * 41 one of those two primes is.
__device__ int scattered(int slot, int count) { return slot * (count % 37 ? 37 : 41) % count; }

// Runs Soft-NMS on the slots [begin, end), calls `emit(rank, index, score)` for each selected box,
// and returns how many there are. `order` gives each slot's index; a small job needs none.
template <class T, class Emit>
__device__ int select_in_block(const SoftNmsParams& p, const Decay<T>& decay, const Slots<T>& slots,
                               const int* order, int begin, int end, Emit emit) {
  __shared__ __align__(16) Round<T> round;
  const Group<T> group{slots, round, begin, end};
  group.load(p, decay, [&](int slot) { return order ? order[slot] : scattered(slot, p.count); });
  Leader<T> leader;
  int done = 0, selected = 0;
  do {
    group.decay_tiles(decay, selected, leader);
    group.find_candidates(leader);
    group.select_candidates(decay, p.cap - done,
                            [&](int rank, int index, T score) { emit(done + rank, index, score); });
    done += selected = round.selected;
  } while (selected > 0 && done < p.cap);
  return done;
}

}  // namespace
}  // namespace rcnn
