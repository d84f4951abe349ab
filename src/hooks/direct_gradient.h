// Lets a backward kernel write or add straight into a parameter's `.grad`. Through the autograd
// engine, every gradient after the first costs an allocation and a pass of its own to add it.
// Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

#include "hooks/leaf_tap.h"

namespace ampengine::detail {

/// The `.grad` behind one input of the autograd node that this thread is running.
///
/// It is available only where no one could tell the difference: in a plain `backward()`, without
/// `inputs`, `create_graph`, anomaly detection or any hook on the way, and where the input is a CPU
/// parameter or its `t()`. A node that uses it returns an undefined gradient for that input.
class DirectGradient {
 public:
  /// `input` counts the node's tensor inputs.
  explicit DirectGradient(std::size_t input);

  /// The caller must multiply a gradient by this before it adds or offers it. It takes the loss
  /// scale off, and weighs the batch in its accumulation window.
  [[nodiscard]] double factor() const { return tap_.factor; }

  /// The gradient so far, shaped like the input, for the caller to add to. Undefined if there is
  /// none, or it is not available. With `keep`, the caller must first multiply it by that.
  [[nodiscard]] at::Tensor to_add_to(double* keep = nullptr) const;

  /// The type that a gradient for `offer` must have.
  [[nodiscard]] c10::ScalarType type() const;
  /// Stores `gradient`, which must not be shared, as the first `.grad` if that is available.
  /// Returns what the node must return: an undefined tensor if it was stored, and else `gradient`.
  [[nodiscard]] at::Tensor offer(at::Tensor gradient) const;

 private:
  std::size_t input_;
  at::Tensor parameter_;  ///< Undefined if not available.
  bool transposed_ = false;
  LeafTap::Direct tap_;
  std::unique_lock<std::mutex> lock_;  ///< The one that autograd holds while it adds.
};

/// The type in which autograd wants the gradient for this input of the running node.
c10::ScalarType gradient_type(std::size_t input);

/// `cast`, a saved cast of this input of the running node, with the input's place in the graph.
at::Tensor with_history_of(std::size_t input, const at::Tensor& cast);

/// Whether a hook, `retain_grad` or `autograd::grad` looks at the gradient of any result of the
/// node that made this input.
bool is_maker_observed(std::size_t input);

}  // namespace ampengine::detail
