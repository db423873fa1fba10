// A stable merge sort of many lists that leaves out the items that take no part, so that its work
// follows their number although the host never learns it. In the first launch a block packs and
// sorts a run of up to 1,024 items. Each further launch merges many runs at once: an item's place
// is the sum of its places in all of them, found by binary search. Bound by launch latency up to
// tens of thousands of items, then by the searches.
//
// An `Order` says what to sort, with these device functions:
//   prepare(list, thread, threads)  any other set-up, which the first launch's threads share
//   key(list, item, key)            sets the key, or returns false to leave the item out
//   put(list, place, item)          takes the result
//   set_length(list, length)        takes the number of items that were sorted
#pragma once

#include <cmath>

#include "common/launch.h"

namespace rcnn {
namespace {

constexpr int kRunBits = 10;  // a first run has an item for each of a block's threads
constexpr int kSortThreads = 1 << kRunBits;
// Shorter first runs take fewer steps and spread over more SMs. They are used while there are so
// few that a merging block has a warp for each.
constexpr int kShortRun = 256, kMostShortRuns = kSortThreads / kWarp;
// The runs that one launch merges. An item searches them all, so once the runs fill the card a
// further launch costs less than a wide merge.
constexpr int kWideMerge = 128, kNarrowMerge = 32;
constexpr int kSearchesInFlight = 4;

// Each list's sorted runs. Run r starts at r * width, and its items are packed at its front.
struct Runs {
  int64_t* keys;  // [lists, items]
  int* items;     // [lists, items]
  int* lengths;   // [lists, count]
  int width, count;
};

__device__ unsigned low_bits(int count) { return count >= kWarp ? kFullWarp : (1u << count) - 1; }

__device__ int warp_sum(int value) {
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kFullWarp, value, step);
  return value;
}

// A binary search for the number of a run's keys that go before `key`. Ties go to the earlier run.
// The run must not be empty.
class Search {
 public:
  Search() = default;
  __device__ Search(const int64_t* run, int length, bool run_is_earlier, int64_t key)
      : run_(run), last_(length - 1), most_(length), passed_(0), bound_(key) {
    if (run_is_earlier) return;
    if (key > INT64_MIN) {
      --bound_;
    } else {
      most_ = 0;
    }
  }

  // Call with falling powers of two. Repeating the last key past the end spares a branch.
  __device__ void advance(int step) {
    if (run_[lesser(passed_ + step - 1, last_)] <= bound_) passed_ += step;
  }

  __device__ int found() const { return lesser(passed_, most_); }

 private:
  const int64_t* run_;
  int last_, most_, passed_;
  int64_t bound_;  // the greatest key that goes before
};

// A block owns a run. Where a list is a single run, this is the whole sort.
template <class Order>
__global__ void __launch_bounds__(kSortThreads, 1) sort_runs(Order order, int items, Runs to) {
  __shared__ int64_t keys[2][kSortThreads];
  __shared__ int members[2][kSortThreads], warp_lengths[kWarp];
  const int list = blockIdx.x / to.count, first = blockIdx.x % to.count * to.width;
  const int own = threadIdx.x, warp = own / kWarp, lane = own % kWarp;
  int64_t key;
  const bool takes_part = first + own < items && order.key(list, first + own, key);
  order.prepare(list, first + own, to.count * blockDim.x);

  const unsigned present = __ballot_sync(kFullWarp, takes_part);
  if (lane == 0) warp_lengths[warp] = __popc(present);
  __syncthreads();
  const int of_lane = lane * kWarp < blockDim.x ? warp_lengths[lane] : 0;
  const int length = warp_sum(of_lane);
  const int packed = warp_sum(lane < warp ? of_lane : 0) + __popc(present & low_bits(lane));
  if (takes_part) keys[0][packed] = key, members[0][packed] = first + own;
  __syncthreads();

  int side = 0;
#pragma unroll
  for (int level = 0; level < kRunBits; ++level, side ^= 1) {
    const int width = 1 << level;
    if (width >= length) break;
    if (own < length) {
      key = keys[side][own];
      const int other = (own & -width) ^ width;
      int place = own & ~width;
      if (other < length) {
        Search search(keys[side] + other, lesser(width, length - other), other < own, key);
#pragma unroll
        for (int bit = level; bit >= 0; --bit) search.advance(1 << bit);
        place += search.found();
      }
      keys[side ^ 1][place] = key, members[side ^ 1][place] = members[side][own];
    }
    __syncthreads();
  }

  if (to.count == 1) {
    if (own == 0) order.set_length(list, length);
    if (own < length) order.put(list, own, members[side][own]);
  } else {
    if (own == 0) to.lengths[blockIdx.x] = length;
    const int at = list * items + first + own;
    if (own < length) to.keys[at] = keys[side][own], to.items[at] = members[side][own];
  }
}

// Merges every `fan` runs into one. The grid is runs x the blocks that share a run's items. Where a
// block has more threads than items, groups of its threads share out the runs to search.
template <class Order>
__global__ void __launch_bounds__(kSortThreads, 1)
    merge_runs(Order order, int items, Runs from, Runs to, int fan) {
  __shared__ int places[kSortThreads];
  const int list = blockIdx.x / from.count, run = blockIdx.x % from.count, merged = run / fan;
  const int first_run = merged * fan, end_run = lesser(first_run + fan, from.count);
  const int* lengths = from.lengths + list * from.count;
  const int length = lengths[run];
  if (run == first_run && blockIdx.y == 0 && threadIdx.x >= blockDim.x - kWarp) {
    int sum = 0;
    for (int r = first_run + threadIdx.x % kWarp; r < end_run; r += kWarp) sum += lengths[r];
    sum = warp_sum(sum);
    if (threadIdx.x == blockDim.x - 1) {
      if (to.count == 1) {
        order.set_length(list, sum);
      } else {
        to.lengths[list * to.count + merged] = sum;
      }
    }
  }
  const int share = round_up(ceil_div(length, int(gridDim.y)), kWarp), first = blockIdx.y * share;
  if (first >= length) return;

  const int group = threadIdx.x / share, groups = blockDim.x / share, own = threadIdx.x % share;
  const bool is_real = group < groups && first + own < length;
  const int64_t* keys = from.keys + list * items;
  const int at = run * from.width + lesser(first + own, length - 1);
  const int64_t key = keys[at];
  const int item = from.items[list * items + at];
  places[threadIdx.x] = first + own;
  __syncthreads();
  int before = 0;
  for (int r = first_run + group; r < end_run && is_real; r += kSearchesInFlight * groups) {
    Search searches[kSearchesInFlight];
    int longest = 1;
#pragma unroll
    for (int i = 0; i < kSearchesInFlight; ++i) {
      const int other = r + i * groups;
      const int other_length = other == run || other >= end_run ? 0 : lengths[other];
      // With no run to search, the item meets only itself, which does not go before it.
      searches[i] = other_length > 0
                        ? Search(keys + other * from.width, other_length, other < run, key)
                        : Search(keys + at, 1, false, key);
      longest = greater(longest, other_length);
    }
    for (int step = 1 << (31 - __clz(longest)); step > 0; step /= 2) {
#pragma unroll
      for (Search& search : searches) search.advance(step);
    }
#pragma unroll
    for (const Search& search : searches) before += search.found();
  }
  if (before > 0) atomicAdd(&places[own], before);
  __syncthreads();
  if (!is_real || group > 0) return;
  if (to.count == 1) return order.put(list, places[own], item);
  const int place = list * items + first_run * from.width + places[own];
  to.keys[place] = key, to.items[place] = item;
}

// Memory for sorting `lists` lists of up to `most_items` each, any number of times.
class Sorter {
 public:
  Sorter(int lists, int most_items, Context& ctx)
      : lists_(lists), sms_(device_attribute(cudaDevAttrMultiProcessorCount)) {
    const int runs = ceil_div(most_items, kSortThreads);
    most_merged_ = lists * runs > sms_ ? kNarrowMerge : kWideMerge;
    for (int i = 0; i < lesser(merges_for(runs), 2); ++i) {
      buffers_[i].keys = ctx.scratch<int64_t>(lists * most_items);
      buffers_[i].items = ctx.scratch<int>(lists * most_items);
      buffers_[i].lengths = ctx.scratch<int>(greater(lists * runs, kMostShortRuns));
    }
  }

  template <class Order>
  void sort(const Order& order, int items, Context& ctx) const {
    Runs from = buffers_[0], to = buffers_[1];
    const bool is_short =
        items > kSortThreads && lists_ * ceil_div(items, kShortRun) <= kMostShortRuns;
    from.width = is_short ? kShortRun : lesser(round_up(items, kWarp), kSortThreads);
    from.count = ceil_div(items, from.width);
    launch(ctx, sort_runs<Order>, lists_ * from.count, from.width, 0, order, items, from);
    for (int merges = merges_for(from.count); merges > 0; --merges, std::swap(from, to)) {
      int fan = 2;  // the same in each remaining launch
      while (std::pow(fan, merges) < from.count) ++fan;
      to.count = ceil_div(from.count, fan), to.width = to.count > 1 ? from.width * fan : items;
      const int runs = lists_ * from.count;
      const int parts =
          std::clamp(sms_ / runs, ceil_div(from.width, kSortThreads), from.width / kWarp);
      launch(ctx, merge_runs<Order>, dim3(runs, parts), kSortThreads, 0, order, items, from, to,
             fan);
    }
  }

 private:
  int merges_for(int runs) const {
    int merges = 0;
    for (; runs > 1; ++merges) runs = ceil_div(runs, most_merged_);
    return merges;
  }

  int lists_, sms_, most_merged_;
  Runs buffers_[2] = {};
};

}  // namespace
}  // namespace rcnn
