#include "runtime/devices.h"

namespace ampengine::detail {

const kernels::Backend* cuda_backend(c10::Device /*device*/) { return nullptr; }
kernels::Stream current_stream(c10::Device /*device*/) { return nullptr; }
std::uint64_t capture_id(c10::Device /*device*/) { return 0; }

}  // namespace ampengine::detail
