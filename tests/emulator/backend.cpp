// Registers each op as torch.ops.rcnn_ops_emulated.<name>, and serves __init__.py.
#include "common/backend.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "block.h"
#include "memory.h"
#include "runtime.h"

namespace rcnn::backend {

using torch::stable::detail::StableLibrary;

const bool kBypassesAllocator = false;
const int64_t kArenaBytes = 0;  // so that each scratch array has bounds of its own

void register_op(const char* name, const char* schema, BoxedOp op) {
  constexpr const char* kNamespace = "rcnn_ops_emulated";
  static StableLibrary schemas(StableLibrary::Kind::FRAGMENT, kNamespace, nullptr, __FILE__, 0);
  static StableLibrary kernels(StableLibrary::Kind::IMPL, kNamespace, "CPU", __FILE__, 0);
  schemas.def((std::string(name) + schema).c_str());
  kernels.impl(name, op);
}

void* current_stream(int) { return nullptr; }

void prepare_memory(void* data, int64_t bytes) { emulator::Range(data, bytes).poison(); }

}  // namespace rcnn::backend

namespace {

// From a tensor's first element to the end of its last.
size_t extent_of(AtenTensorHandle tensor) {
  int64_t rank, *sizes, *strides, last = 0;
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
  for (int64_t d = 0; d < rank; ++d) {
    if (sizes[d] == 0) return 0;
    last += (sizes[d] - 1) * strides[d];
  }
  return (last + 1) * aoti_torch_dtype_element_size(dtype);
}

}  // namespace

extern "C" {

// The linker sends the ops' requests for a tensor's data through here.
#define EMULATOR_WRAP(function, Pointer, writable)                           \
  AOTITorchError __real_##function(AtenTensorHandle, Pointer*);              \
  AOTITorchError __wrap_##function(AtenTensorHandle tensor, Pointer* data) { \
    const AOTITorchError status = __real_##function(tensor, data);           \
    if (status == AOTI_TORCH_SUCCESS) {                                      \
      emulator::add_device_memory({*data, extent_of(tensor)}, writable);     \
    }                                                                        \
    return status;                                                           \
  }
EMULATOR_WRAP(aoti_torch_get_data_ptr, void*, true)
EMULATOR_WRAP(torch_get_mutable_data_ptr, void*, true)
EMULATOR_WRAP(torch_get_const_data_ptr, const void*, false)
#undef EMULATOR_WRAP

#pragma GCC visibility push(default)
void emulator_seed(uint64_t seed) { emulator::seed_schedule(seed); }
const char* emulator_end_op() {
  emulator::forget_device_memory();
  return emulator::take_later_fault();
}
void emulator_counts(emulator::Counts* counts) { *counts = emulator::counts; }
#pragma GCC visibility pop

}  // extern "C"
