// NMS on CUDA: a sort ranks the boxes that take part, and one launch decides them. A very large
// image is decided in windows, each screened first. No launch depends on the data.
#include "nms/cuda_decide.h"
#include "nms/cuda_screen.h"
#include "nms/rotated_overlap.h"

namespace rcnn {
namespace {

constexpr int kMostBlocks = 256;       // of an image; a block needs 128 shared bytes for each
constexpr int kLeastThreads = 128;     // with fewer, shared memory would limit the blocks of an SM
constexpr int kLeastWindow = 1 << 16;  // rows whose comparisons cost more than screening them
constexpr int kMostWindows = 32;       // so that all their sorts take a time linear in the boxes

struct Team {
  int blocks, threads;
};

// An image's share of the card. A block shares among its warps as many recent tiles as the image
// has blocks (see cuda_decide.h), so a large batch is better served by smaller blocks. It needs a
// thread to watch each of those tiles.
Team team_for(int images, int tiles, int threads_an_sm) {
  const int share = device_attribute(cudaDevAttrMultiProcessorCount) * threads_an_sm / images;
  int threads = lesser(tiles * kWarp, threads_an_sm);
  while (threads > kLeastThreads && share / threads < lesser(2 * threads / kWarp, tiles)) {
    threads = round_up(threads / 2, kWarp);
  }
  return {std::clamp(share / threads, 1, std::min({tiles, threads, kMostBlocks})), threads};
}

template <class Overlap>
void suppress(const Overlap& overlap, const NmsParams& p, Context& ctx) {
  const Ranking<Overlap> ranking(overlap, p, ctx);
  const int images = static_cast<int>(p.images), count = ranking.count;
  const Sorter sorter(images, count, ctx);
  sorter.sort(ByScore<Overlap>{p, ranking}, count, ctx);

  const auto [blocks, threads] = team_for(images, ranking.tile_count(), kDecideThreads<Overlap>);
  const size_t hit_bytes = round_up(blocks * kWarp, threads) * sizeof(unsigned);

  const int size = std::max(kLeastWindow, round_up(count / kMostWindows, kWarp));
  const bool screens = images == 1 && count >= 2 * size && ranking.cap >= size / 2;
  Window<Overlap> window{ranking, 0, screens ? size : count};
  if (screens) {
    window.entries = ctx.scratch<int>(count);
    window.least = ctx.scratch<Place>(ceil_div(ranking.cap, kWarp));
  }
  for (int spent = 0; window.first < count; spent += blocks) {
    if (window.first > 0) screen(window, sorter, ctx);
    launch(ctx, decide_tiles<Overlap>, dim3(images, blocks), threads, hit_bytes, p, ranking,
           ceil_div(window.end, kWarp), spent);
    window.first = window.end;
    window.end = count - window.first < size + size / 2 ? count : window.first + size;
  }
}

}  // namespace

void run(const NmsParams& p, Context& ctx) {
  if (p.images == 0 || p.count == 0 || p.cap == 0) {
    fill_bytes(ctx, p.indices, p.images * p.cap, 0xff);
    fill_bytes(ctx, p.counts, p.images, 0);
  } else if (!p.host_count) {
    with_overlap_test(p, [&](const auto& overlap) { suppress(overlap, p, ctx); });
  } else {  // the kernel writes the count straight to the host, which spares a copy
    const PinnedWord count;
    NmsParams direct = p;
    direct.counts = count.get(), direct.host_count = nullptr;
    run(direct, ctx);
    check_cuda(cudaStreamSynchronize(stream_of(ctx)));
    *p.host_count = *count.get();
  }
}

}  // namespace rcnn
