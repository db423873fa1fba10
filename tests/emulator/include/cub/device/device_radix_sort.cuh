// Stands in for CUB's device-wide radix sort. It counts the launches and memsets that CUB makes.
#pragma once

#include <cuda_runtime.h>

namespace cub {

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* storage, size_t& storage_bytes, const Key* keys_in,
                               Key* keys_out, const Value* values_in, Value* values_out,
                               int64_t count, int begin_bit = 0, int end_bit = 8 * sizeof(Key),
                               cudaStream_t = nullptr) {
    emulator::radix_sort(storage, storage_bytes,
                         {kOrder<Key>, sizeof(Key), sizeof(Value), keys_in, values_in, keys_out,
                          values_out, count, begin_bit, end_bit});
    return cudaSuccess;
  }

  template <class Key>
  static cudaError_t SortKeys(void* storage, size_t& storage_bytes, const Key* keys_in,
                              Key* keys_out, int64_t count, int begin_bit = 0,
                              int end_bit = 8 * sizeof(Key), cudaStream_t = nullptr) {
    emulator::radix_sort(storage, storage_bytes,
                         {kOrder<Key>, sizeof(Key), 0, keys_in, nullptr, keys_out, nullptr, count,
                          begin_bit, end_bit});
    return cudaSuccess;
  }

 private:
  template <class Key>
  static constexpr auto kOrder = std::is_floating_point_v<Key> ? emulator::RadixSort::kFloating
                                 : std::is_signed_v<Key>       ? emulator::RadixSort::kSigned
                                                               : emulator::RadixSort::kUnsigned;
};

}  // namespace cub
