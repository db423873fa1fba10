// Which memory a kernel may touch: the op's tensors, its block's shared memory and its own stack.
#pragma once

#include "range.h"

namespace emulator {

// Device memory is the tensors that the running op has taken a pointer to.
void add_device_memory(Range range, bool writable);
void forget_device_memory();

// Host memory that kernels may touch too, from now on.
void add_pinned_memory(Range range);

// Faults unless `part` lies in one piece of device memory.
void check_device_range(Range part, Access access);

// The host memory from which the next kernel's threads copy their arguments.
void set_arguments(Range range);

// Faults unless the running thread, or the host code of a .cu file, may do this.
void check_access(Range part, Access access);

}  // namespace emulator
