// How a CUDA thread finds the maxima of one bin, alone or as a member of a team.
#pragma once

#include "roi_pool/roi_pool.h"

namespace rcnn {

// Loads that a thread has in flight. Most bins have about ten pixels, so more would often be spare.
constexpr int kPixelsAtOnce = 2;

template <class T>
struct Maximum {
  T value;
  int32_t place;  // y * W + x

  // `beats`, for maxima that come in any order.
  __device__ void merge(const Maximum& other) {
    if (other.place > place ? beats(other.value, value) : !beats(value, other.value)) *this = other;
  }
};

// Goes through every `team`-th pixel of a bin in row-major order, from the `member`-th on. One loop
// over all rows keeps loads in flight however narrow the bin is.
class BinWalk {
 public:
  int count;       // of the pixels to visit
  uint32_t place;  // y * W + x of the present one
  int64_t offset;  // its elements into the plane

  __device__ __forceinline__ BinWalk(const Planes& map, Rectangle bin, int member, int team)
      : count(bin.empty() ? 0 : bin.rows.size() * bin.columns.size()), width_(bin.columns.size()) {
    int row = 0, down = 0;
    if (team > 1 && count > 0) {
      count = (static_cast<unsigned>(count) + team - 1 - member) / team;
      row = member / width_, column_ = member % width_;
      down = team / width_, across_ = team % width_;
    }
    const auto move = [&](int y, int x) {
      return Move{static_cast<uint32_t>(y) * map.width + x, map.offset(0, 0, y, x)};
    };
    const Move first = move(bin.rows.begin + row, bin.columns.begin + column_);
    place = first.place, offset = first.offset;
    straight_ = move(down, across_), wrapped_ = move(down + 1, across_ - width_);
  }

  __device__ __forceinline__ void advance() {
    column_ += across_;
    const bool wraps = column_ >= width_;
    if (wraps) column_ -= width_;
    place += wraps ? wrapped_.place : straight_.place;
    offset += wraps ? wrapped_.offset : straight_.offset;
  }

 private:
  struct Move {
    uint32_t place;
    int64_t offset;
  };

  int width_, column_ = 0, across_ = 1;
  Move straight_, wrapped_;  // a step that stays within the bin's columns, and one that wraps
};

// The maxima of a member's pixels. `read(offset)` gives a pixel's channels.
template <class T, int Channels, class Read>
__device__ __forceinline__ void scan_bin(const Planes& map, Rectangle bin, int member, int team,
                                         Read read, Maximum<T> (&best)[Channels]) {
  const int32_t first = bin.empty() ? kNoPixel : bin.rows.begin * map.width + bin.columns.begin;
#pragma unroll
  for (Maximum<T>& one : best) one = {bin.empty() ? 0 : -T{INFINITY}, first};
  BinWalk walk(map, bin, member, team);
#pragma unroll 1
  for (int left = walk.count; left > 0; left -= kPixelsAtOnce) {
    decltype(read(0)) pixels[kPixelsAtOnce];
    int32_t places[kPixelsAtOnce];
#pragma unroll
    for (int i = 0; i < kPixelsAtOnce; ++i) {
      // Reading the last pixel again changes no maximum, and leaves the loads without a branch.
      if (i > 0 && i < left) walk.advance();
      pixels[i] = read(walk.offset), places[i] = walk.place;
    }
    walk.advance();
#pragma unroll
    for (int i = 0; i < kPixelsAtOnce; ++i) {
#pragma unroll
      for (int c = 0; c < Channels; ++c) {
        const T value = widen<T>(pixels[i].at[c]);
        if (beats(value, best[c].value)) best[c] = {value, places[i]};
      }
    }
  }
}

}  // namespace rcnn
