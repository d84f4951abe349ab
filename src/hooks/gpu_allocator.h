// What only LibTorch's CUDA allocator offers. The build picks with_cuda.cpp or without_cuda.cpp.
// Checked on LibTorch 2.11.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace ampengine::detail {

double gpu_memory_fraction(c10::Device device);
void set_gpu_memory_fraction(c10::Device device, double fraction);

/// From now on, for good. A size of 0 is a free. The listener runs under the allocator's lock.
void listen_to_gpu_allocator(void (*listener)(c10::Device device, std::uintptr_t address,
                                              std::int64_t size));

}  // namespace ampengine::detail
