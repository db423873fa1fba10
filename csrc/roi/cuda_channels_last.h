// A tensor in channels-last order, for warps whose lanes go along channels. Any other layout is
// copied. A warp of the copy takes neighbouring pixels and neighbouring packs of channels, so both
// its loads and its stores use whole sectors with no shared memory. Bound by device memory.
#pragma once

#include "roi/cuda_tiles.h"

namespace rcnn {
namespace {

constexpr int kPacksAbreast = 4;   // lanes on one pixel
constexpr int kCopiedValues = 16;  // by a thread, whose loads are in flight together
constexpr int kCopiedSlice = kPacksAbreast * kCopiedValues;  // channels

// Copies `from` to [count, H, W, packs], padded with the last channel. U is any type of the right
// size.
template <class U, int N>
__global__ void __launch_bounds__(kRoiThreads)
    to_channels_last(Planes from, int64_t count, int64_t channels, Pack<U, N>* to) {
  const int64_t slices = ceil_div(channels, kCopiedSlice), packs = ceil_div(channels, N);
  const int64_t item = global_thread() / kPacksAbreast, plane = item / from.pixels();
  const int64_t n = plane / slices;
  const int64_t first = (plane - n * slices) * kCopiedSlice + threadIdx.x % kPacksAbreast * N;
  if (n >= count || first >= channels) return;
  const unsigned pixel = item - plane * from.pixels(), width = from.width;
  const int last = lesser<int64_t>(channels - 1 - first, kCopiedSlice);
  const U* const values =
      static_cast<const U*>(from.data) + from.offset(n, first, pixel / width, pixel % width);
  Pack<U, N> loaded[kCopiedValues / N];
#pragma unroll
  for (int i = 0; i < kCopiedValues; ++i) {
    const unsigned channel = lesser(i / N * kPacksAbreast * N + i % N, last);
    loaded[i / N].at[i % N] = values[channel * from.channel_stride];
  }
  to += (n * from.pixels() + pixel) * packs + first / N;
#pragma unroll
  for (int i = 0; i < kCopiedValues / N; ++i) {
    if (i * kPacksAbreast * N <= last) to[i * kPacksAbreast] = loaded[i];
  }
}

// A [count, channels, H, W] tensor with each pixel's channels in aligned packs of 16 bytes: `from`
// itself, or a copy.
template <class S>
Planes channels_last(const Planes& from, int64_t count, int64_t channels, Context& ctx) {
  constexpr int kPack = 16 / sizeof(S);
  if (is_packed<S, kPack>(from, channels)) return from;
  using U = std::conditional_t<sizeof(S) == 2, uint16_t, BitsOf<Compute<S>>>;
  const int64_t padded = round_up(channels, kPack), pixels = count * from.pixels();
  auto* const copy = ctx.scratch<Pack<U, kPack>>(pixels * padded / kPack);
  const int64_t threads = pixels * ceil_div(channels, kCopiedSlice) * kPacksAbreast;
  launch(ctx, to_channels_last<U, kPack>, blocks_for(threads, kRoiThreads), kRoiThreads, 0, from,
         count, channels, copy);
  return {copy, from.pixels() * padded, 1, from.width * padded, padded, from.height, from.width};
}

}  // namespace
}  // namespace rcnn
