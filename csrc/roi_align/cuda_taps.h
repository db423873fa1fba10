// A RoI's taps as CUDA kernels need them, for any axis with SampleAxis's interface.
#pragma once

#include "roi/cuda_tiles.h"
#include "roi_align/roi_align.h"

namespace rcnn {
namespace {

constexpr int kTableTaps = 512;  // for each axis; a bin with more than its share takes more rounds

template <class T, class Offset>
struct alignas(2 * std::max(sizeof(T), sizeof(Offset))) Tap {
  Offset offset;  // in elements
  T weight;
};

// The taps of a tile's bins along one axis, in shared memory.
template <class T, class Offset>
struct TapTable {
  Tap<T, Offset> taps[kTableTaps];  // [bin][tap]
  int counts[kMaxTileSide];
  int next_samples[kMaxTileSide];  // the first of each bin whose taps are not held
  int room;                        // for each bin; odd, against bank conflicts

  RCNN_HD void share_among(int bins) { room = (kTableTaps / bins - 1) | 1; }
  RCNN_HD const Tap<T, Offset>* of(int bin) const { return taps + bin * room; }
};

// What it takes to fill a TapTable.
template <class Axis, class Offset>
struct TapSource {
  Axis axis;
  int first_bin, bins;
  Offset stride, bin_stride;  // of a pixel, and from one bin's planes to the next one's

  // Holds the taps of as many of a bin's samples as fit: its first ones, or if `resume` those after
  // the ones held so far. Returns whether any are left.
  template <class T>
  __device__ __forceinline__ bool fill(TapTable<T, Offset>& table, int slot, bool resume) const {
    const int bin = first_bin + slot, room = table.room;
    const Range left =
        overlap(axis.samples(bin), {resume ? table.next_samples[slot] : 0, kMaxGrid});
    int end = left.end;
    // A sample has two taps at most, so room / 2 of them always fit. Close ones share their taps,
    // and fit while they start before `last`, the first pixel whose right neighbour has no room.
    if (left.size() > room / 2) {
      const int last = axis.sample(bin, left.begin).pixel + room - 1;
      const auto is_beyond = [&](int i) { return axis.sample(bin, i).pixel >= last; };
      if (is_beyond(end - 1)) end = greater(first_where(end, is_beyond), left.begin + room / 2);
    }
    int count = 0;
    axis.for_each_tap(bin, {left.begin, end}, [&](int pixel, T weight) {
      table.taps[slot * room + count++] = {pixel * stride + bin * bin_stride, weight};
    });
    table.counts[slot] = count;
    table.next_samples[slot] = end;
    return end < left.end;
  }
};

// Calls `visit(i, weight)` for a bin's tap on the i-th of some pixels.
template <class Axis, class F>
RCNN_HD void for_each_tap_on(const Axis& axis, int bin, Range pixels, F visit) {
  Range samples = axis.samples(bin);
  if (samples.size() > pixels.size()) {  // skip those that are far away
    const auto first_from = [&](int pixel) {
      return first_where(samples.end, [&](int i) { return axis.sample(bin, i).pixel >= pixel; });
    };
    samples = overlap(samples, {first_from(pixels.begin - 1), first_from(pixels.end)});
  }
  axis.for_each_tap(bin, samples, [&](int pixel, auto weight) {
    if (pixels.holds(pixel)) visit(pixel - pixels.begin, weight);
  });
}

}  // namespace
}  // namespace rcnn
