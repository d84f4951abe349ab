#pragma once

#include "kernels/backend.h"

namespace ampengine::kernels::cuda {

/// Launches on the current device. Throws `std::runtime_error` if a launch is refused.
const Backend& backend();

/// Whether the current device can run these kernels: it is new enough, and so is its driver.
bool can_run();

/// Whether work given to `stream` is being recorded into a CUDA graph.
bool is_capturing(Stream stream);

}  // namespace ampengine::kernels::cuda
