#include <torch/csrc/stable/library.h>

#include "common/backend.h"

namespace rcnn::backend {

using torch::stable::detail::StableLibrary;

const bool kBypassesAllocator = false;
const int64_t kArenaBytes = 1 << 20;  // the most that the small pool of torch's allocator serves

void register_op(const char* name, const char*, BoxedOp op) {
  static StableLibrary kernels(StableLibrary::Kind::IMPL, "rcnn_ops", "CUDA", __FILE__, 0);
  kernels.impl(name, op);
}

void* current_stream(int device_index) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index, &stream));
  return stream;
}

void prepare_memory(void*, int64_t) {}

}  // namespace rcnn::backend
