// LibTorch's streams, for code that is also built without CUDA.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

namespace ampengine::detail {

/// The device's current stream.
inline c10::Stream stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace ampengine::detail
