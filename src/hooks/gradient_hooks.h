// Hooks on autograd's accumulation of gradients. Checked on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

namespace ampengine::detail {

using GradientListener = std::function<void(const at::Tensor& parameter)>;

/// Calls `listener`, for as long as it lives, each time backward has added to the leaf's gradient.
/// The hook is the tensor's own, so it survives a change of type or device.
void listen_for_gradient(const at::Tensor& parameter,
                         const std::shared_ptr<GradientListener>& listener);

}  // namespace ampengine::detail
