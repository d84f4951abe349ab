#include "optim/devices.h"

namespace ampengine::detail {

const kernels::Backend* cuda_backend(c10::Device /*device*/) { return nullptr; }
kernels::Stream current_stream(c10::Device /*device*/) { return nullptr; }
bool is_capturing(c10::Device /*device*/) { return false; }

}  // namespace ampengine::detail
