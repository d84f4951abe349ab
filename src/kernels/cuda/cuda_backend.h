#pragma once

#include <cstdint>

#include "kernels/backend.h"
#include "kernels/rows/all.h"

namespace ampengine::kernels::cuda {

/// Launches on the current device. Throws `std::runtime_error` if a launch is refused.
const Backend& backend();

/// Launches a layer's kernel on the stream.
void run_rows(const AnyRowKernel& any, Stream stream);

/// That of the code which the current device runs, such as 80. It is 0 if the device or its driver
/// is too old for these kernels.
int architecture();

/// A number of its own for each capture of `stream` into a CUDA graph, and 0 outside one.
std::uint64_t capture_id(Stream stream);

}  // namespace ampengine::kernels::cuda
