// One warp's share of the gather in roi/cuda_gather.h: the sums of a window of 2 x 4 pixels, in
// registers, with lanes along channels. The lanes first weigh 32 bins on the window, one each, and
// then add those bins together in a loop that is little but loads and multiply-adds.
#pragma once

#include "common/launch.h"
#include "roi/roi.h"

namespace rcnn {
namespace {

// Of all shapes with 8 pixels, the squarest meets the fewest bins.
constexpr int kWindowRows = 2, kWindowColumns = 4, kWindowPixels = kWindowRows * kWindowColumns;
constexpr int kLoadsAtOnce = 4;  // in flight together; registers hold no more

// A lane's channels: as many as its registers hold, since weighing costs the same for any number.
template <class S>
struct LaneChannels {
  static constexpr int kCount = 32 / sizeof(Compute<S>);
  static constexpr int kPack = 16 / sizeof(S);  // in one load or store
  static constexpr int kPacks = kCount / kPack;
  static constexpr int kBinsAtOnce = kLoadsAtOnce / kPacks;
};

// A warp's shared memory.
template <class T>
struct WindowTables {
  // Of each lane's RoI. The bins near the window are numbered RoI by RoI, from `starts` on.
  int64_t starts[kWarp];
  struct alignas(16) Near {
    int roi, top, left, columns;
  } near[kWarp];
  // Of 32 of those bins.
  Pack<T, kWindowPixels> weights[kWarp];
  int64_t offsets[kWarp];  // in the output's gradient, in bytes
};

template <class S, class T = Compute<S>>
class Window {
  using Lane = LaneChannels<S>;

 public:
  // Lane l's j-th pack is the (j * team_lanes + l)-th of the slice.
  T sums[kWindowPixels][Lane::kCount] = {};

  // With few channels the warp forms teams of lanes, which take turns at the bins.
  static RCNN_HD int team_lanes_for(int64_t channels) {
    int lanes = kLoadsAtOnce;
    while (lanes < kWarp && lanes * Lane::kCount < channels) lanes *= 2;
    return lanes;
  }

  // `slice` points to the first of `channels` in the first bin of the output's gradient.
  __device__ __forceinline__ Window(int top, int left, const S* slice, int channels, int team_lanes)
      : top(top), left(left), team_lanes(team_lanes), slice(reinterpret_cast<const char*>(slice)) {
#pragma unroll
    for (int j = 0; j < Lane::kPacks; ++j) {
      const int channel = (j * team_lanes + (threadIdx.x & (team_lanes - 1))) * Lane::kPack;
      offsets[j] = channel < channels ? channel * sizeof(S) : 0;
    }
  }

  // Adds the bins of one RoI from each lane, in the lanes' order. A lane with none passes -1.
  // Warps that were given the same RoIs take `turns` at their bins, 32 at a time.
  template <class Grid>
  __device__ __forceinline__ void add_rois(int roi, int turn, int turns, const Grid* grids,
                                           const Planes& grad, WindowTables<T>& tables) {
    const int lane = threadIdx.x % kWarp;
    Rectangle bins{};
    if (roi >= 0)
      bins = grids[roi].bins_near({{top, top + kWindowRows}, {left, left + kWindowColumns}});
    const int own = bins.empty() ? 0 : bins.rows.size() * bins.columns.size();
    int64_t end = own;
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const int64_t before = __shfl_up_sync(kFullWarp, end, step);
      if (lane >= step) end += before;
    }
    // The numbers end at -1, so that the loop needs no register for their count.
    int64_t first = -__shfl_sync(kFullWarp, end, kWarp - 1);
    tables.starts[lane] = first + end - own;
    tables.near[lane] = {roi, bins.rows.begin, bins.columns.begin, bins.columns.size()};
    __syncwarp();

    for (first += turn * kWarp; first < 0; first += turns * kWarp) {
      // Lanes past the last bin take that one again, so that every address is valid.
      const int64_t number = lesser<int64_t>(first + lane, -1);
      int owner = 0;
#pragma unroll
      for (int step = kWarp / 2; step > 0; step /= 2) {
        if (tables.starts[owner + step] <= number) owner += step;
      }
      const auto near = tables.near[owner];
      const unsigned index = number - tables.starts[owner];
      const int y = near.top + index / near.columns, x = near.left + index % near.columns;
      Pack<T, kWindowPixels> weights = {};
      if (first + lane < 0) {
        weights = grids[near.roi].template weigher<kWindowRows, kWindowColumns>(y, top, left)(x);
      }
      add_bins(grad.offset(near.roi, 0, y, x) * sizeof(S), weights, tables);
    }
  }

  // Gives every team the sums of all.
  __device__ __forceinline__ void join_teams() {
#pragma unroll 1
    for (int step = team_lanes; step < kWarp; step *= 2) {
#pragma unroll
      for (int i = 0; i < kWindowPixels * Lane::kCount; ++i) {
        T& sum = sums[i / Lane::kCount][i % Lane::kCount];
        sum += __shfl_xor_sync(kFullWarp, sum, step);
      }
    }
  }

 private:
  // Adds one bin from each lane.
  __device__ __forceinline__ void add_bins(int64_t offset,
                                           const Pack<T, kWindowPixels>& own_weights,
                                           WindowTables<T>& tables) {
    const int lane = threadIdx.x % kWarp;
    bool reads = false;
#pragma unroll
    for (int i = 0; i < kWindowPixels; ++i) reads |= own_weights.at[i] != 0;
    // Bins that miss the window go to the back.
    const unsigned wanted = __ballot_sync(kFullWarp, reads);
    const int count = __popc(wanted), before = __popc(wanted & ((1u << lane) - 1));
    const int rank = reads ? before : count + lane - before;
    // Rank r becomes bin r / teams of team r % teams, and a team's bins lie side by side.
    const int shift = __ffs(team_lanes) - 1, teams = kWarp >> shift;
    const int place = (rank << shift) % kWarp + (rank << shift) / kWarp;
    __syncwarp();
    tables.weights[place] = own_weights, tables.offsets[place] = offset;
    __syncwarp();

    int first = lane & -team_lanes;
#pragma unroll 1
    for (int todo = count; todo > 0;
         todo -= teams * Lane::kBinsAtOnce, first += Lane::kBinsAtOnce) {
      using Values = Pack<S, Lane::kPack>;
      Values values[Lane::kBinsAtOnce][Lane::kPacks];
#pragma unroll
      for (int b = 0; b < Lane::kBinsAtOnce; ++b) {
#pragma unroll
        for (int j = 0; j < Lane::kPacks; ++j) {
          values[b][j] =
              *reinterpret_cast<const Values*>(slice + tables.offsets[first + b] + offsets[j]);
        }
      }
#pragma unroll
      for (int b = 0; b < Lane::kBinsAtOnce; ++b) {
        const Pack<T, kWindowPixels> weights = tables.weights[first + b];
        T wide[Lane::kCount];
#pragma unroll
        for (int c = 0; c < Lane::kCount; ++c)
          wide[c] = widen<T>(values[b][c / Lane::kPack].at[c % Lane::kPack]);
#pragma unroll
        for (int i = 0; i < kWindowPixels; ++i) {
          if (weights.at[i] == 0) continue;  // an infinite gradient stays on its own pixels
#pragma unroll
          for (int c = 0; c < Lane::kCount; ++c)
            sums[i][c] = std::fma(weights.at[i], wide[c], sums[i][c]);
        }
      }
    }
  }

  int top, left, team_lanes;
  const char* slice;
  unsigned offsets[Lane::kPacks];  // of this lane's packs in a bin, in bytes
};

}  // namespace
}  // namespace rcnn
