// The glue that an op.cpp needs: tensors to plain views, device checks, allocation, registration.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <ostream>
#include <vector>

#include "common/backend.h"
#include "common/check.h"
#include "common/context.h"
#include "common/matrix.h"

namespace rcnn {

using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Prints a tensor's sizes in a message, as [3, 4].
struct ShapeOf {
  const Tensor& tensor;
};
std::ostream& operator<<(std::ostream& out, ShapeOf shape);

// Throws, naming the argument, for a dtype that no kernel reads. Booleans read as u8.
DType dtype_of(const Tensor& tensor, const char* name);

// The same, refusing integers too.
DType floating_dtype_of(const Tensor& tensor, const char* name);

// A view of the last two dimensions; a 1-d tensor is one column.
Matrix matrix_of(const Tensor& tensor, const char* name);

// The same for a tensor that must be [N, 4].
Matrix boxes_of(const Tensor& tensor, const char* name);

// One run of an op: fixes the device, makes it current, and owns the scratch memory.
class Call final : public Context {
 public:
  Call(const Tensor& first, const char* name);

  // Throws, naming both devices, unless `tensor` is where the first one is.
  void check_device(const Tensor& tensor, const char* name) const;

  bool on_cpu() const { return !guard_; }

  // An uninitialised output: contiguous, or with the strides of a dense permutation.
  Tensor empty(Sizes sizes, DType dtype) const;
  Tensor empty(Sizes sizes, Sizes strides, DType dtype) const;

  // `tensor` itself if it has that dtype, else a converted copy.
  Tensor cast(const Tensor& tensor, DType dtype) const;

  void* stream() const override;

 private:
  static constexpr int64_t kStackBytes = 32 << 10;   // spares small CPU calls the allocator
  static constexpr int64_t kScratchAlignment = 128;  // a GPU's cache line

  void* allocate(int64_t bytes) override;

  const char* first_name_;
  int32_t device_type_, device_index_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> scratch_;
  alignas(kScratchAlignment) char stack_[kStackBytes];
  char* arena_ = stack_;  // small scratch is carved from here
  int64_t arena_left_ = backend::kBypassesAllocator ? kStackBytes : 0;
};

// Registers the function `name` as torch.ops.rcnn_ops.<name>; `schema` starts at the parenthesis.
#define RCNN_OP(name, schema)                     \
  [[maybe_unused]] const bool name##_registered = \
      (::rcnn::backend::register_op(#name, schema, TORCH_BOX(&name)), true)

}  // namespace rcnn
