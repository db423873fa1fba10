#include "memory.h"

#include <algorithm>
#include <vector>

#include "block.h"
#include "shared.h"

// From the linker: this library's code and initialised data, where constant tables live.
extern "C" const char __ehdr_start[], _edata[];

namespace emulator {
namespace {

struct Buffer {
  Range range;
  bool writable;
};

std::vector<Buffer> buffers;
std::vector<Range> pinned;
Range arguments;

bool in_buffers(Range part, bool writes) {
  for (const Buffer& buffer : buffers) {
    if (buffer.range.holds(part) && (buffer.writable || !writes)) return true;
  }
  return false;
}

[[noreturn]] __attribute__((noinline)) void fault_outside_buffers(Range part, Access access) {
  if (in_buffers(part, false)) fault("write to an input tensor");
  const auto distance = [&](const Buffer& buffer) {
    const Range whole = buffer.range;
    return part.begin < whole.begin ? whole.begin - part.begin
                                    : part.begin - std::min(part.begin, whole.begin + whole.bytes);
  };
  constexpr uintptr_t kFar = 1 << 20;
  const auto nearest = std::ranges::min_element(buffers, {}, distance);
  if (nearest == buffers.end() || distance(*nearest) > kFar) {
    fault("out-of-bounds ", access.name(), " far from any tensor: a host pointer or a wild index");
  }
  fault_out_of_bounds(part, access, "the nearest tensor", nearest->range);
}

}  // namespace

void add_device_memory(Range range, bool writable) {
  if (range.bytes && !in_buffers(range, writable)) buffers.push_back({range, writable});
}

void forget_device_memory() { buffers.clear(); }

void add_pinned_memory(Range range) { pinned.push_back(range); }

void check_device_range(Range part, Access access) {
  if (part.bytes && !in_buffers(part, access.writes)) fault_outside_buffers(part, access);
}

void set_arguments(Range range) { arguments = range; }

void check_access(Range part, Access access) {
  if (Range(stacks, sizeof(stacks)).holds(part)) return;
  if (current < 0) {
    if (in_buffers(part, false)) fault_later("host code touches device memory");
    return;
  }
  if (!access.writes && arguments.holds(part)) return;
  if (is_shared(part)) return check_shared(part, access);
  if (in_buffers(part, access.writes)) return;
  if (std::ranges::any_of(pinned, [&](Range range) { return range.holds(part); })) return;
  if (access.writes || !Range(__ehdr_start, _edata - __ehdr_start).holds(part)) {
    fault_outside_buffers(part, access);
  }
}

}  // namespace emulator
