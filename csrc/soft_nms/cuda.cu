// Soft-NMS on CUDA. A sort groups the boxes by class and orders them by place; one block runs each
// group's rounds; a second sort merges the groups. A small job is one block and no sort. The number
// of rounds depends on the data, so they all run in one launch. Bound by their latency.
#include "nms/cuda_sort.h"
#include "soft_nms/cuda_select.h"

namespace rcnn {
namespace {

constexpr int kGroupBits = 8;  // about two groups for each SM; classes beyond that share groups
constexpr int kGroups = 1 << kGroupBits;
constexpr int kMaxUnsorted = 512;  // up to here the sorts' launches cost more than they save
static_assert(kMaxUnsorted < 37 * 41, "see `scattered`");

// Sorts the boxes that take part by group and place.
template <class T>
struct PlaceOrder {
  SoftNmsParams p;
  T floor;
  int* indices;  // null if the boxes are not sorted
  uint8_t* groups;
  int* length;
  T* final_scores;  // of each box, or null if there are no groups to merge

  __device__ uint8_t group_of(int index) const {
    uint64_t group = p.classes.data ? sort_key(p.classes, index, 0) : 0;
    for (int shift = 32; shift >= kGroupBits; shift /= 2) group ^= group >> shift;
    return group % kGroups;
  }

  __device__ void prepare(int, int index, int) const {
    if (final_scores && index < p.count) final_scores[index] = kGone<T>;
  }

  __device__ bool key(int, int index, int64_t& key) const {
    key = uint64_t{group_of(index)} << kPlaceBits | place_of(p.boxes.box<T>(index));
    return p.scores.at<T>(index) >= floor;
  }

  __device__ void put(int, int place, int index) const {
    indices[place] = index, groups[place] = group_of(index);
  }

  __device__ void set_length(int, int sorted) const { *length = sorted; }

  __device__ int first_of_group(unsigned group) const {
    int low = 0;
    for (int high = *length; low < high;) {
      const int middle = low + (high - low) / 2;
      if (groups[middle] < group) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// Sorts the selected boxes of all groups into the output.
template <class T>
struct FinalOrder {
  SoftNmsParams p;
  const T* final_scores;
  int* total;

  __device__ void prepare(int, int, int) const {}

  __device__ bool key(int, int index, int64_t& key) const {
    key = sort_key(final_scores[index]);
    return final_scores[index] >= 0;
  }

  __device__ void put(int, int place, int index) const {
    if (place >= p.cap) return;
    p.indices[place] = index, static_cast<T*>(p.final_scores)[place] = final_scores[index];
  }

  __device__ void set_length(int, int selected) const { *total = selected; }
};

// A block for each group. A single group writes the output; several leave it to be merged.
template <class T>
__global__ void __launch_bounds__(kSelectThreads<T>, 1)
    select_groups(PlaceOrder<T> placed, Decay<T> decay, Slots<T> slots, int* total) {
  const SoftNmsParams& p = placed.p;
  int begin = 0, end = placed.indices ? *placed.length : p.count;
  if (placed.final_scores) {
    const int edge = placed.first_of_group(blockIdx.x + threadIdx.x % 2);
    begin = __shfl_sync(kFullWarp, edge, 0), end = __shfl_sync(kFullWarp, edge, 1);
  }
  const auto emit = [&](int rank, int index, T score) {
    if (placed.final_scores) {
      placed.final_scores[index] = score;
    } else {
      p.indices[rank] = index, static_cast<T*>(p.final_scores)[rank] = score;
    }
  };
  const int selected =
      begin < end ? select_in_block(p, decay, slots, placed.indices, begin, end, emit) : 0;
  if (threadIdx.x == 0 && !placed.final_scores) *total = selected;
}

template <class T>
void select(const SoftNmsParams& p, Context& ctx, int* total) {
  const Decay<T> decay(p);
  const Slots<T> slots{ctx.scratch<Pack<Box<T>, 1>>(p.count), ctx.scratch<T>(p.count),
                       ctx.scratch<int>(p.count),
                       p.classes.data ? ctx.scratch<int64_t>(p.count) : nullptr};
  const auto run_rounds = [&](const PlaceOrder<T>& placed) {
    launch(ctx, select_groups<T>, placed.final_scores ? kGroups : 1, kSelectThreads<T>, 0, placed,
           decay, slots, total);
  };
  if (p.count <= kMaxUnsorted) return run_rounds({p});

  const Sorter sorter(1, p.count, ctx);
  const PlaceOrder<T> placed{p,
                             decay.floor,
                             ctx.scratch<int>(p.count),
                             ctx.scratch<uint8_t>(p.count),
                             ctx.scratch<int>(1),
                             p.classes.data ? ctx.scratch<T>(p.count) : nullptr};
  sorter.sort(placed, p.count, ctx);
  run_rounds(placed);
  if (placed.final_scores) sorter.sort(FinalOrder<T>{p, placed.final_scores, total}, p.count, ctx);
}

}  // namespace

void run(const SoftNmsParams& p, Context& ctx) {
  int* total = ctx.scratch<int>(1);
  with_compute_type(p.dtype, [&](auto zero) { select<decltype(zero)>(p, ctx, total); });
  *p.host_count = std::min(read_back(ctx, total), p.cap);
}

}  // namespace rcnn
