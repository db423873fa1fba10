// How CUDA blocks share out a [K, C, PH, PW] tensor. A block owns a tile: one RoI, a slice of
// channels and a rectangle of bins, staged in shared memory as [channel][bin]. Its threads can then
// go along channels on one side of the tile and along bins on the other, coalesced on both.
#pragma once

#include "common/launch.h"
#include "roi/roi.h"

namespace rcnn {

constexpr int kRoiThreads = 256;
constexpr int kTileBytes = 16 << 10;  // 64 channels of 64 bins
constexpr int kMaxTileSide = 32;      // bins
constexpr int kUsualSlice = 64;       // channels: 256 contiguous bytes of a channels-last pixel
constexpr int kLeastSlice = 16;       // narrower slices leave most of a block's threads idle
constexpr int kEnoughBlocks = 264;    // two for each SM of an H100

// Division by a run-time constant as one multiplication; exact while n * value < 2^31.
struct Divisor {
  int value;
  uint32_t inverse;

  Divisor() = default;
  explicit Divisor(int value) : value(value), inverse(ceil_div(uint64_t{1} << 31, value)) {}

  RCNN_HD int quotient(int n) const { return uint64_t{inverse} * static_cast<uint32_t>(n) >> 31; }
};

// The channels that a thread pools at once: 16 bytes if they are one load, else four loads.
template <class S, bool Packed>
constexpr int kGroup = Packed ? 16 / sizeof(S) : 4;

struct Tiling {
  Divisor slice, groups, bins, columns;  // a whole tile's
  int rows, pitch;                       // the pitch is odd, against bank conflicts
  unsigned rois, across, down, blocks;
  bool along_channels;  // whether neighbouring threads read neighbouring channels, or bins

  Tiling(const RoiParams& p, int value_bytes, int group) {
    const auto even_part = [](int64_t size, int64_t most) {
      return static_cast<int>(ceil_div(size, ceil_div(size, most)));
    };
    const int values = kTileBytes / value_bytes;
    const int most_bins = values / round_up(std::min<int64_t>(p.channels, kUsualSlice), group);
    // With few channels only smaller rectangles can make enough blocks.
    const bool is_small = p.rois * p.pooled.pixels() * ceil_div(p.channels, kLeastSlice) <
                          kEnoughBlocks * kMaxTileSide * kMaxTileSide;
    const int side = is_small ? kMaxTileSide / 2 : kMaxTileSide;
    columns = Divisor(even_part(p.pooled.width, side));
    rows = even_part(p.pooled.height, std::min(most_bins / columns.value, side));
    bins = Divisor(rows * columns.value);
    pitch = bins.value | 1;
    across = ceil_div(p.pooled.width, columns.value);
    down = ceil_div(p.pooled.height, rows);
    const int64_t rectangles = p.rois * across * down;
    int most = std::max(values / pitch / kUsualSlice, 1) * kUsualSlice;
    while (most > kLeastSlice && rectangles * ceil_div(p.channels, most) < kEnoughBlocks) most /= 2;
    slice = Divisor(round_up(std::min<int64_t>(p.channels, most), group));
    groups = Divisor(slice.value / group);
    blocks = blocks_for(rectangles * ceil_div(p.channels, slice.value), 1);
    rois = static_cast<unsigned>(p.rois);
    along_channels = p.levels[0].map.channel_stride < p.levels[0].map.column_stride;
  }

  RCNN_HD int values() const { return slice.value * pitch; }
};

// One thread's share of a tile: a bin, and the channels `channel + i * step` for i below a group.
struct TileItem {
  int y, x, bin, channel, step;
};

// Where a block's tile lies in the pooled tensor, and its size.
struct TilePlace {
  int64_t roi, channel;
  int top, left, channels, rows, columns;
};

// This block's. Blocks go through the RoIs first, so that one slice of the maps fills the L2 cache.
__device__ __forceinline__ TilePlace place_of_block(const RoiParams& p, const Tiling& t) {
  TilePlace place;
  unsigned index = blockIdx.x;
  place.left = index % t.across * t.columns.value, index /= t.across;
  place.top = index % t.down * t.rows, index /= t.down;
  place.roi = index % t.rois;
  place.channel = int64_t{index / t.rois} * t.slice.value;
  place.channels = static_cast<int>(lesser<int64_t>(t.slice.value, p.channels - place.channel));
  place.rows = lesser(t.rows, p.pooled.height - place.top);
  place.columns = lesser(t.columns.value, p.pooled.width - place.left);
  return place;
}

struct Tile : TilePlace {
  Tiling tiling;

  __device__ __forceinline__ Tile(const TilePlace& place, const Tiling& t)
      : TilePlace(place), tiling(t) {}
  __device__ __forceinline__ Tile(const RoiParams& p, const Tiling& t)
      : Tile(place_of_block(p, t), t) {}

  // Calls `body(item)` for this thread's items, the same ones at every call.
  template <int Group, bool Packed, class F>
  __device__ __forceinline__ void for_each_item(F body) const {
    const Divisor inner = tiling.along_channels ? tiling.groups : tiling.bins;
    for (int i = threadIdx.x; i < tiling.groups.value * tiling.bins.value; i += blockDim.x) {
      const int slow = inner.quotient(i), fast = i - slow * inner.value;
      const int bin = tiling.along_channels ? slow : fast;
      const int group = tiling.along_channels ? fast : slow;
      const int y = tiling.columns.quotient(bin), x = bin - y * tiling.columns.value;
      const TileItem item{y, x, bin, Packed ? group * Group : group,
                          Packed ? 1 : tiling.groups.value};
      if (y < rows && x < columns && item.channel < channels) body(item);
    }
  }

  // Where the i-th channel of an item is staged.
  RCNN_HD int slot(const TileItem& item, int i) const {
    return (item.channel + i * item.step) * tiling.pitch + item.bin;
  }

  // Calls `body(slot, offset)` for this thread's values. Neighbouring threads take neighbouring
  // bins of `planes`; each keeps its bin and steps through the channels, so an address is one add.
  template <class F>
  __device__ __forceinline__ void for_each_value(const Planes& planes, F body) const {
    const int abreast = greater(tiling.bins.quotient(blockDim.x), 1);  // channels
    for (int i = threadIdx.x; i < abreast * tiling.bins.value; i += blockDim.x) {
      const int first = tiling.bins.quotient(i), bin = i - first * tiling.bins.value;
      const int y = tiling.columns.quotient(bin), x = bin - y * tiling.columns.value;
      if (y >= rows || x >= columns) continue;
      int64_t offset = planes.offset(roi, channel + first, top + y, left + x);
#pragma unroll 1  // unrolling takes a division, which costs more than these few steps
      for (int c = first; c < channels; c += abreast, offset += abreast * planes.channel_stride) {
        body(c * tiling.pitch + bin, offset);
      }
    }
  }
};

// Reads an item's channels of any pixel of a map. Channels past the tile's repeat its last one, so
// that no load needs a test.
template <class S, bool Packed>
struct GroupReader {
  using Group = Pack<S, kGroup<S, Packed>>;
  static constexpr int kLoads = Packed ? 1 : kGroup<S, Packed>;

  const char* planes[kLoads];

  RCNN_HD GroupReader(const Planes& map, int64_t image, const Tile& tile, const TileItem& item) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int c = lesser(item.channel + i * item.step, tile.channels - 1);
      planes[i] =
          static_cast<const char*>(map.data) + map.offset(image, tile.channel + c) * sizeof(S);
    }
  }

  // The pixel that is `bytes` into its plane.
  RCNN_HD Group operator()(int64_t bytes) const {
    if constexpr (Packed) {
      return *reinterpret_cast<const Group*>(planes[0] + bytes);
    } else {
      Group group;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) group.at[i] = *reinterpret_cast<const S*>(planes[i] + bytes);
      return group;
    }
  }
};

// Whether every pixel's channels are whole, aligned packs of N.
template <class S, int N>
bool is_packed(const Planes& planes, int64_t channels) {
  return planes.channel_stride == 1 && is_aligned_for<Pack<S, N>>(planes.data) &&
         (channels | planes.batch_stride | planes.row_stride | planes.column_stride) % N == 0;
}

// Calls `body(S{}, packed)` with the maps' element type and, as a type, whether 16-byte loads fit.
template <class F>
void with_map_access(const RoiParams& p, F body) {
  with_floating_type(p.dtype, [&](auto stored) {
    using S = decltype(stored);
    const bool packed = std::all_of(p.levels, p.levels + p.level_count, [&](const Level& level) {
      return is_packed<S, kGroup<S, true>>(level.map, p.channels);
    });
    packed ? body(stored, std::true_type{}) : body(stored, std::false_type{});
  });
}

}  // namespace rcnn
