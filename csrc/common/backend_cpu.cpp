#include <sys/mman.h>
#include <torch/csrc/stable/library.h>

#include "common/backend.h"
#include "common/blocks.h"

namespace rcnn::backend {

using torch::stable::detail::StableLibrary;

#ifdef __SANITIZE_ADDRESS__
const bool kBypassesAllocator = false;  // one buffer for all would hide an overrun
#else
const bool kBypassesAllocator = true;
#endif
const int64_t kArenaBytes = 0;

void register_op(const char* name, const char* schema, BoxedOp op) {
  static StableLibrary schemas(StableLibrary::Kind::FRAGMENT, "rcnn_ops", nullptr, __FILE__, 0);
  static StableLibrary kernels(StableLibrary::Kind::IMPL, "rcnn_ops", "CPU", __FILE__, 0);
  schemas.def((std::string(name) + schema).c_str());
  kernels.impl(name, op);
}

void* current_stream(int) { return nullptr; }

// Faulting a fresh output in 4 KB at a time costs more than most kernels do.
void prepare_memory([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace rcnn::backend
