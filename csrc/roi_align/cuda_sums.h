// The two ways in which a block's threads share out a tile's sums of row weight x column weight x
// pixel. Both leave them in the staged tile, or after the first round of taps add them to it. A bin
// with no taps gets 0.
#pragma once

#include "roi_align/cuda_taps.h"

namespace rcnn {
namespace {

constexpr int kRowsAtOnce = 4;  // whose loads are in flight together; all that ratio 2 needs

// What a tile reads. `Offset` holds any element's distance from `planes`.
template <class S, class Offset>
struct TileInput {
  const S* planes;  // the tile's first channel of the RoI's image; null if the RoI is not valid
  Offset channel_stride;
  TapTable<Compute<S>, Offset> rows, columns;
};

// Tells nvcc that a pointer from shared memory is to global memory. A pack comes as whole words, or
// nvcc would unpack and repack its 16-bit values.
template <class V>
__device__ __forceinline__ V load(const V* address) {
  using Short = std::conditional_t<sizeof(V) == 2, uint16_t, uint32_t>;
  using Long = std::conditional_t<sizeof(V) == 8, uint64_t, uint4>;
  using Bits = std::conditional_t<sizeof(V) <= 4, Short, Long>;
  return bit_cast<V>(__ldg(reinterpret_cast<const Bits*>(address)));
}

// Calls `body` with `count`, clamped to [1, Most], as a type. Loops over that many rows unroll, so
// their loads are issued together and none is wasted.
template <int Most, class F>
__device__ __forceinline__ void with_count(int count, F body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

// A thread sums one bin for a group of channels, which if `Packed` are one 16-byte load.
template <class Stored, class OffsetType, int Group, bool Packed>
struct ThreadSums {
  using S = Stored;
  using T = Compute<S>;
  using Offset = OffsetType;
  static constexpr int kChannels = Group;
  // A single channel keeps loads in flight by taking more columns. Its bins are often wide, as in
  // mask targets, and four rows of every bin on an SM would not stay in a small L1 cache.
  static constexpr int kMostRows = Group == 1 ? 2 : kRowsAtOnce, kColumns = Group == 1 ? 4 : 1;

  static int threads(const Tiling&) { return kRoiThreads; }

  static __device__ __forceinline__ void add(const Tile& tile, const TileInput<S, Offset>& input,
                                             bool first_round, T* staged) {
    tile.for_each_item<Group, Packed>([&](const TileItem& item) {
      const auto read = [&](Offset pixel) {
        Pack<S, Group> group;
        if constexpr (Packed) {
          const S* const first = input.planes + (pixel + item.channel);
          group = load(reinterpret_cast<const Pack<S, Group>*>(first));
        } else {
#pragma unroll
          for (int c = 0; c < Group; ++c) {
            const int channel = lesser(item.channel + c * item.step, tile.channels - 1);
            group.at[c] = load(input.planes + (pixel + channel * input.channel_stride));
          }
        }
        return group;
      };
      const int height = input.rows.counts[item.y];
      const int width = height > 0 ? input.columns.counts[item.x] : 0;
      // A sum for every few rows, since one long sum of equal terms drifts.
      for (int top = 0; top == 0 || top < height; top += kMostRows) {
        T sums[Group] = {};
        with_count<kMostRows>(height - top, [&](auto count) {
          constexpr int kRows = decltype(count)::value;
          Tap<T, Offset> rows[kRows];
#pragma unroll
          for (int i = 0; i < kRows; ++i) rows[i] = input.rows.of(item.y)[top + i];
#pragma unroll kColumns
          for (int j = 0; j < width; ++j) {
            const Tap<T, Offset> column = input.columns.of(item.x)[j];
            Pack<S, Group> pixels[kRows];
#pragma unroll
            for (int i = 0; i < kRows; ++i) pixels[i] = read(rows[i].offset + column.offset);
#pragma unroll
            for (int i = 0; i < kRows; ++i) {
              const T weight = rows[i].weight * column.weight;
#pragma unroll
              for (int c = 0; c < Group; ++c) {
                sums[c] = std::fma(weight, widen<T>(pixels[i].at[c]), sums[c]);
              }
            }
          }
        });
        if (!first_round || top > 0) {
#pragma unroll
          for (int c = 0; c < Group; ++c) sums[c] += staged[tile.slot(item, c)];
        }
#pragma unroll
        for (int c = 0; c < Group; ++c) staged[tile.slot(item, c)] = sums[c];
      }
    });
  }
};

// Four lanes share a bin, a column of taps each, and a warp takes eight bins of one row. On an NCHW
// map a load then reads along one row of pixels. Taps stay in registers across all the channels.
template <class Stored>
struct QuadSums {
  using S = Stored;
  using T = Compute<S>;
  using Offset = uint32_t;
  static constexpr int kChannels = 4, kQuad = 4, kWarpBins = kWarp / kQuad;

  // With fewer channels the taps are used too few times, and with fewer bins most lanes idle.
  static bool suit(const RoiParams& p) {
    return p.channels >= 2 * kChannels && p.pooled.width >= kWarpBins / 2;
  }

  static int threads(const Tiling& tiling) {
    const int warps = tiling.rows * ceil_div(tiling.columns.value, kWarpBins);
    return std::clamp(warps * kWarp, 2 * kWarp, kRoiThreads);
  }

  // The quad's total of `sums[i]`, in its i-th lane.
  static __device__ __forceinline__ T total(const T (&sums)[kQuad]) {
    const auto exchange = [](T low, T high, int bit) {
      const bool is_high = threadIdx.x & bit;
      return (is_high ? high : low) + __shfl_xor_sync(kFullWarp, is_high ? low : high, bit);
    };
    const T first = exchange(sums[0], sums[1], 1), second = exchange(sums[2], sums[3], 1);
    return exchange(first, second, 2);
  }

  static __device__ __forceinline__ void add(const Tile& tile, const TileInput<S, Offset>& input,
                                             bool first_round, T* staged) {
    const int in_quad = threadIdx.x % kQuad, quad = threadIdx.x % kWarp / kQuad;
    const int across = ceil_div(tile.columns, kWarpBins);
    const Offset channel_stride = input.channel_stride;
    for (int task = threadIdx.x / kWarp; task < tile.rows * across; task += blockDim.x / kWarp) {
      const int y = task / across, x = task % across * kWarpBins + quad;
      const bool inside = x < tile.columns;
      const int height = input.rows.counts[y];
      const int width = inside && height > 0 ? input.columns.counts[x] : 0;

      // Adds this lane's j-th column, over up to kRowsAtOnce rows, to every channel.
      const auto add_column = [&](int top, int j, auto count) {
        constexpr int kRows = decltype(count)::value;
        const bool reads = j < width, adds = !first_round || top > 0 || j >= kQuad;
        const S* pixels[kRows] = {};
        T weights[kRows] = {};
        if (reads) {
          const Tap<T, Offset> column = input.columns.of(x)[j];
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
            const Tap<T, Offset> row = input.rows.of(y)[top + i];
            pixels[i] = input.planes + (row.offset + column.offset);
            weights[i] = row.weight * column.weight;
          }
        }
        T* slot = staged + in_quad * tile.tiling.pitch + y * tile.tiling.columns.value + x;
        S values[kChannels][kRows] = {};
#pragma unroll 1
        for (int channel = 0; channel < tile.channels; channel += kChannels) {
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
            const Offset plane = lesser(channel + c, tile.channels - 1) * channel_stride;
#pragma unroll
            for (int i = 0; i < kRows; ++i) {
              if (reads) values[c][i] = load(pixels[i] + plane);
            }
          }
          T sums[kChannels] = {};
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
#pragma unroll
            for (int i = 0; i < kRows; ++i) {
              sums[c] = std::fma(weights[i], widen<T>(values[c][i]), sums[c]);
            }
          }
          const T sum = total(sums);
          if (inside) *slot = adds ? *slot + sum : sum;
          slot += kChannels * tile.tiling.pitch;
        }
      };

      // The whole warp takes every step, for the shuffles.
      for (int top = 0; top == 0 || top < height; top += kRowsAtOnce) {
        for (int j = in_quad; __any_sync(kFullWarp, j == 0 || j < width); j += kQuad) {
          with_count<kRowsAtOnce>(height - top, [&](auto count) { add_column(top, j, count); });
        }
      }
    }
  }
};

}  // namespace
}  // namespace rcnn
