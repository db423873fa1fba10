// RoIPool backward. A block owns a band of the map's gradient for a few channels, in shared memory,
// and reads the rows of bins that touch it in memory order. A warp takes one row in all those
// channels and sums the bins that share an argmax. The warps then add to the band in turn: no
// atomics, so results repeat. Bound by those turns.
#include "roi/cuda_parts.h"
#include "roi_pool/roi_pool.h"

namespace rcnn {
namespace {

constexpr int kWarps = kRoiThreads / kWarp;
constexpr int kBandBytes = 32 << 10;  // leaves room for four blocks on an SM
constexpr int kLeastBand = 256;       // pixels; thinner bands would all read the same bins
constexpr int kDepth = 4;             // rows that a warp loads and adds at once; more would spill
constexpr int kRowsAtOnce = kWarps * kDepth;
static_assert(kRoiThreads % kRowsAtOnce == 0);

// Each row of a RoI's bins is a part.
template <class T>
struct RowPlanner {
  RoiPoolBackward p;

  RCNN_HD Roi<T> roi(int64_t i) const { return p.roi<T>(i / p.pooled.height); }

  RCNN_HD Rectangle place(int64_t i, const Roi<T>& roi) const {
    return {row_axis(p, roi).pixels(i % p.pooled.height),
            column_axis(p, roi).extent(p.pooled.width)};
  }
};

// How blocks share out an image's gradient.
struct Banding {
  int columns, channels;  // of bins, that a warp takes at once
  unsigned slices, bands;
  uint32_t pixels;  // in a band

  Banding(const RoiPoolBackward& p, int value_bytes) {
    columns = std::clamp(p.pooled.width, 1, kWarp);
    channels = std::min<int64_t>(kWarp / columns, p.channels);
    slices = blocks_for(p.channels, channels);
    const int64_t plane = p.levels[0].map.pixels();
    const int64_t to_fit = ceil_div(plane, kBandBytes / value_bytes / channels);
    const int64_t to_fill = 2 * kEnoughBlocks / (p.images * slices);
    pixels = ceil_div(plane, std::max(to_fit, std::min(to_fill, plane / kLeastBand)));
    bands = ceil_div(plane, pixels);
  }
};

// A block's sums: for each channel, consecutive pixels by y * W + x. Before them each lane has a
// spare one, to which it adds when it has no term: that keeps tests out of the turns.
template <class T>
struct Band {
  T* sums;
  int64_t channel;
  int channels;
  uint32_t begin, size;
};

// A bin's gradient, and the sum that it goes to.
template <class T>
struct Term {
  T value;
  int sum;
};

__device__ __forceinline__ int spare_sum() { return static_cast<int>(threadIdx.x % kWarp) - kWarp; }

// Where a row of bins starts in its RoI's first channel, in bytes.
struct alignas(16) RowStart {
  uint64_t gradient, argmax;
};

template <class V>
__device__ __forceinline__ V read_at(const V* first, uint64_t bytes) {
  return *reinterpret_cast<const V*>(reinterpret_cast<const char*>(first) + bytes);
}

// Adds up each run of lanes that go to one sum, and leaves the total in the last of them. Bins of a
// row that share an argmax do form a run: a bin between two others holds their common pixels and
// no pixel that both lack, so it has the same maximum.
template <class T>
__device__ __forceinline__ void merge_runs(Term<T> (&terms)[kDepth], int longest) {
  const int lane = threadIdx.x % kWarp;
  int before[kDepth];  // the lanes of the run before this one
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    const bool continues = __shfl_up_sync(kFullWarp, terms[i].sum, 1) == terms[i].sum && lane > 0;
    const unsigned starts = __ballot_sync(kFullWarp, !continues);
    before[i] = __clz(starts << (kWarp - 1 - lane));
    if (~starts & 2u << lane) terms[i].sum = spare_sum();
  }
#pragma unroll 1
  for (int step = 1; step < longest; step *= 2) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const T other = __shfl_up_sync(kFullWarp, terms[i].value, step);
      if (step <= before[i]) terms[i].value += other;
    }
  }
}

// Adds the whole block's terms, and ends with a barrier.
template <class T>
__device__ __forceinline__ void add_in_turns(const Term<T> (&terms)[kDepth], T* sums) {
  const int warp = threadIdx.x / kWarp;
#pragma unroll 1
  for (int turn = 0; turn < kWarps; ++turn) {
    if (turn == warp) {
#pragma unroll
      for (const Term<T>& term : terms) {
        sums[term.sum] += term.value;
        __syncwarp();
      }
    }
    __syncthreads();
  }
}

// Adds some rows of bins to the band. A lane keeps its channel and column, and it loads the next
// terms before it adds the present ones.
template <class S, class T>
__device__ __forceinline__ void add_rows(const RoiPoolBackward& p, const Banding& banding,
                                         const Band<T>& band, const Hits& rows) {
  __shared__ RowStart starts[kRoiThreads];
  const Planes grad = p.pooled;
  // Spare rows and lanes repeat the last ones, so that no load needs a test.
  const int row = rows[lesser<int>(threadIdx.x, rows.size - 1)];
  const int64_t roi = row / grad.height, y = row % grad.height;
  starts[threadIdx.x] = {grad.offset(roi, 0, y) * sizeof(S),
                         (roi * p.channels * grad.pixels() + y * grad.width) * sizeof(int32_t)};
  __syncthreads();
  const int lane = threadIdx.x % kWarp, own_row = threadIdx.x / kWarp * kDepth;
  const int c = lane / banding.columns, first_sum = c * band.size;
  const int64_t channel = band.channel + lesser(c, band.channels - 1);
  for (int left = 0; left < grad.width; left += banding.columns) {
    const int x = left + lane % banding.columns, column = lesser(x, grad.width - 1);
    const int own_rows = c < band.channels && x == column ? rows.size - own_row : 0;
    const S* gradient = static_cast<const S*>(grad.data) + grad.offset(0, channel, 0, column);
    const int32_t* argmax = p.argmax + channel * grad.pixels() + column;
    S values[kDepth];
    int32_t places[kDepth];
    const auto load = [&](int first) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const RowStart start = starts[first + own_row + i];
        places[i] = read_at(argmax, start.argmax), values[i] = read_at(gradient, start.gradient);
      }
    };
    load(0);
    for (int first = 0; first < rows.size; first += kRowsAtOnce) {
      Term<T> terms[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const uint32_t pixel = places[i] - band.begin;
        const bool adds = (pixel < band.size) & (first + i < own_rows);
        terms[i] = {widen<T>(values[i]), adds ? first_sum + static_cast<int>(pixel) : spare_sum()};
      }
      merge_runs(terms, banding.columns);
      if (first + kRowsAtOnce < rows.size) load(first + kRowsAtOnce);
      add_in_turns(terms, band.sums);
    }
  }
}

// Blocks go through the channels first, so that the L2 cache merges their channels-last writes.
template <class S>
__global__ void __launch_bounds__(kRoiThreads, sizeof(S) == 8 ? 2 : 4)
    scatter_bands(RoiPoolBackward p, Parts rows, Banding banding) {
  using T = Compute<S>;
  const Planes map = p.levels[0].map;
  const unsigned image = blockIdx.x / banding.slices / banding.bands;
  const uint32_t begin = blockIdx.x / banding.slices % banding.bands * banding.pixels;
  const int64_t channel = int64_t{blockIdx.x % banding.slices} * banding.channels;
  const Band<T> band{dynamic_shared<T>() + kWarp, channel,
                     static_cast<int>(lesser<int64_t>(banding.channels, p.channels - channel)),
                     begin, lesser<uint32_t>(banding.pixels, map.pixels() - begin)};
  const int values = band.channels * band.size;
  for (int i = static_cast<int>(threadIdx.x) - kWarp; i < values; i += kRoiThreads)
    band.sums[i] = 0;
  __syncthreads();

  const Range pixel_rows{static_cast<int>(begin / map.width),
                         static_cast<int>((begin + band.size - 1) / map.width + 1)};
  for_each_batch<kRoiThreads>(
      rows, map_index(image, 0), {pixel_rows, {0, map.width}}, [](int64_t) { return true; },
      [&](const Hits& hits) { add_rows<S>(p, banding, band, hits); });

  // The map's gradient is dense in either layout, so a plane's pixels are evenly spaced.
  // Neighbouring threads write neighbouring channels if those lie closer.
  const int abreast = map.column_stride > 1 ? band.channels : 1, step = kRoiThreads / abreast;
  if (threadIdx.x >= abreast * step) return;
  for (int c = threadIdx.x % abreast; c < band.channels; c += abreast) {
    S* const first = static_cast<S*>(map.data) + map.offset(image, channel + c, 0, begin);
#pragma unroll 2
    for (uint32_t i = threadIdx.x / abreast; i < band.size; i += step) {
      first[i * map.column_stride] = narrow<S>(band.sums[c * band.size + i]);
    }
  }
}

}  // namespace

void run(const RoiPoolBackward& p, Context& ctx) {
  if (p.images == 0 || p.channels == 0 || p.levels[0].map.pixels() == 0) return;
  with_floating_type(p.dtype, [&](auto stored) {
    using S = decltype(stored);
    using T = Compute<S>;
    const Banding banding(p, sizeof(T));
    const Parts rows = plan(p.rois * p.pooled.height, RowPlanner<T>{p}, ctx);
    launch(ctx, scatter_bands<S>, blocks_for(p.images * banding.slices * banding.bands, 1),
           kRoiThreads, (kWarp + banding.channels * banding.pixels) * sizeof(T), p, rows, banding);
  });
}

}  // namespace rcnn
