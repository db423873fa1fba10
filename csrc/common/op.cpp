#include "common/op.h"

#include <torch/csrc/stable/ops.h>

#include "common/blocks.h"

// New in torch 2.11, so null on 2.10.
extern "C" [[gnu::weak, gnu::visibility("default")]] AOTITorchError torch_from_blob(
    void* data, int64_t rank, const int64_t* sizes, const int64_t* strides, int64_t offset,
    int32_t dtype, int32_t device_type, int32_t device_index, AtenTensorHandle* tensor,
    int32_t layout, const uint8_t* metadata, int64_t metadata_size,
    void (*deleter)(void* data, void* context), void* context);

namespace rcnn {
namespace {

using torch::headeronly::ScalarType;

// In DType's order.
constexpr ScalarType kScalarTypes[] = {ScalarType::Half,   ScalarType::BFloat16, ScalarType::Float,
                                       ScalarType::Double, ScalarType::Byte,     ScalarType::Char,
                                       ScalarType::Short,  ScalarType::Int,      ScalarType::Long};

int32_t shim_dtype(DType dtype) {
  namespace detail = torch::stable::detail;
  return detail::to<int32_t>(detail::from(kScalarTypes[static_cast<int>(dtype)]));
}

struct Device {
  int32_t type, index;
};

Device device_of(const Tensor& tensor) {
  Device device;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device.type));
  device.index = tensor.get_device_index();
  return device;
}

std::ostream& operator<<(std::ostream& out, Device device) {
  if (device.type == aoti_torch_device_type_cpu()) return out << "cpu";
  if (device.type == aoti_torch_device_type_cuda()) return out << "cuda:" << device.index;
  return out << "a device of type " << device.type;
}

// A dense CPU tensor on a recycled block; null if that does not suit `bytes`.
AtenTensorHandle on_a_block(Sizes sizes, Sizes strides, DType dtype, double bytes) {
  if (bytes < kSmallestBlock || bytes > kLargestBlock || !torch_from_blob) return nullptr;
  const Block block = take_block(static_cast<int64_t>(bytes));
  if (!block.word) return nullptr;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(torch_from_blob(
      block.data(), static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(), 0,
      shim_dtype(dtype), aoti_torch_device_type_cpu(), -1, &handle, aoti_torch_layout_strided(),
      nullptr, 0, [](void*, void* word) { give_back({reinterpret_cast<uintptr_t>(word)}); },
      reinterpret_cast<void*>(block.word)));
  return handle;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
  out << '[';
  for (int64_t d = 0; d < shape.tensor.dim(); ++d) out << (d ? ", " : "") << shape.tensor.size(d);
  return out << ']';
}

DType dtype_of(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Bool) return DType::u8;
  const auto found = std::find(std::begin(kScalarTypes), std::end(kScalarTypes), type);
  if (found == std::end(kScalarTypes)) {
    fail(name, " must be float16, bfloat16, float32, float64, uint8 or a signed integer type, got ",
         torch::headeronly::toString(type));
  }
  return static_cast<DType>(found - kScalarTypes);
}

DType floating_dtype_of(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  const auto found = std::find(std::begin(kScalarTypes), std::end(kScalarTypes), type);
  const auto dtype = static_cast<DType>(found - kScalarTypes);
  if (!is_floating(dtype)) {
    fail(name, " must be float16, bfloat16, float32 or float64, got ",
         torch::headeronly::toString(type));
  }
  return dtype;
}

Matrix matrix_of(const Tensor& tensor, const char* name) {
  const Sizes strides = tensor.strides();
  const size_t rank = strides.size();
  check(rank > 0, name, " must have at least one dimension, got a scalar");
  return {tensor.const_data_ptr(), strides[rank == 1 ? 0 : rank - 2], strides[rank - 1],
          dtype_of(tensor, name)};
}

Matrix boxes_of(const Tensor& tensor, const char* name) {
  check(tensor.dim() == 2 && tensor.size(1) == 4, name, " must have shape [N, 4], got ",
        ShapeOf{tensor});
  return matrix_of(tensor, name);
}

Call::Call(const Tensor& first, const char* name) : first_name_(name) {
  const Device device = device_of(first);
  device_type_ = device.type;
  device_index_ = device.index;
  if (device_type_ != aoti_torch_device_type_cpu()) guard_.emplace(device_index_);
}

void Call::check_device(const Tensor& tensor, const char* name) const {
  const Device device = device_of(tensor);
  check(device.type == device_type_ && (on_cpu() || device.index == device_index_), first_name_,
        " and ", name, " must be on one device, got ", Device{device_type_, device_index_}, " and ",
        device);
}

Tensor Call::empty(Sizes sizes, DType dtype) const {
  std::vector<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    strides[d] = stride;
    check(!__builtin_mul_overflow(stride, std::max<int64_t>(sizes[d], 1), &stride),
          "the output would have more than 2^63 elements");
  }
  return empty(sizes, strides, dtype);
}

Tensor Call::empty(Sizes sizes, Sizes strides, DType dtype) const {
  double bytes = size_of(dtype);
  for (const int64_t size : sizes) bytes *= static_cast<double>(size);
  AtenTensorHandle handle =
      backend::kBypassesAllocator ? on_a_block(sizes, strides, dtype, bytes) : nullptr;
  const auto status = handle ? AOTI_TORCH_SUCCESS
                             : aoti_torch_empty_strided(
                                   static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(),
                                   shim_dtype(dtype), device_type_, device_index_, &handle);
  // The stable ABI gives no cause. The wording is what code that retries with a smaller batch
  // seeks.
  check(status == AOTI_TORCH_SUCCESS, on_cpu() ? "Out of memory" : "CUDA out of memory",
        ". Could not allocate ", bytes / (1 << 20), " MiB on ",
        Device{device_type_, device_index_});
  Tensor tensor(handle);
  backend::prepare_memory(tensor.mutable_data_ptr(), static_cast<int64_t>(bytes));
  return tensor;
}

Tensor Call::cast(const Tensor& tensor, DType dtype) const {
  if (tensor.scalar_type() == kScalarTypes[static_cast<int>(dtype)]) return tensor;
  Tensor result = empty(tensor.sizes(), dtype);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(result.get(), tensor.get(), 0));
  return result;
}

void* Call::stream() const { return backend::current_stream(device_index_); }

void* Call::allocate(int64_t bytes) {
  const auto from_torch = [&](int64_t size) {
    return static_cast<char*>(scratch_.emplace_back(empty({size}, DType::u8)).mutable_data_ptr());
  };
  bytes = std::max<int64_t>(bytes, 1);  // never a null pointer, which memcpy must not get
  if (bytes > arena_left_) {
    if (bytes >= backend::kArenaBytes) return from_torch(bytes);
    arena_ = from_torch(arena_left_ = backend::kArenaBytes);
  }
  bytes = round_up(bytes, kScratchAlignment);
  arena_left_ -= bytes;
  return std::exchange(arena_, arena_ + bytes);
}

int thread_count() { return static_cast<int>(torch::stable::get_num_threads()); }

void run_on_threads(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                    void* data) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, body, data));
}

}  // namespace rcnn
