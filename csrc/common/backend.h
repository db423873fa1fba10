// What differs between the libraries that share the op.cpp objects: CPU, CUDA and the tests'
// emulator each define these once.
#pragma once

#include <cstdint>

namespace rcnn::backend {

using BoxedOp = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);

// Called as the library loads. Only the CPU library defines the schema.
void register_op(const char* name, const char* schema, BoxedOp op);

void* current_stream(int device_index);

// Sees every output and scratch allocation before a kernel does.
void prepare_memory(void* data, int64_t bytes);

// Whether small scratch may come from the thread's stack, and large tensors from recycled blocks.
extern const bool kBypassesAllocator;

// Scratch requests below this size share allocations of this size; with 0, each gets its own.
extern const int64_t kArenaBytes;

}  // namespace rcnn::backend
