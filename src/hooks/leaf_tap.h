// Changes what a backward pass adds to a leaf's `.grad`. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

namespace ampengine::detail {

/// While it lives, gradients g that reach the leaf make `.grad` = keep x `.grad` + share x the sum
/// of inverse_scale x g. The user's hooks on the leaf see inverse_scale x g.
class LeafTap {
 public:
  /// Each tensor is one number on the leaf's device. An undefined factor is 1.
  struct Options {
    at::Tensor inverse_scale = {};  ///< fp32.
    at::Tensor overflowed = {};  ///< fp32, beside `inverse_scale`. A g that is not finite sets it.
    at::Tensor keep = {};
    at::Tensor share = {};
    bool widens = false;  ///< A 16-bit leaf's `.grad` is fp32.
    /// The caller will look for an overflow in `.grad`, so a kernel may write straight into that.
    bool is_scanned_later = false;
  };

  LeafTap(const at::Tensor& leaf, Options options);
  ~LeafTap();
  LeafTap(const LeafTap&) = delete;
  LeafTap& operator=(const LeafTap&) = delete;

  /// Call after the pass. It applies `keep` if no gradient came.
  void finish();
  [[nodiscard]] bool has_written() const;

  /// How a CPU kernel that writes straight into `.grad` must do the tap's work.
  struct Direct {
    double factor = 1;  ///< On the new gradient.
    bool widens = false;
  };
  /// Unset if the gradient must go through autograd, because of a tap or a user's hook.
  static std::optional<Direct> direct(const at::Tensor& leaf);
  /// Call just before such a write. The kernel must multiply `.grad` by the result.
  static double begin_write(const at::Tensor& leaf);
  static bool is_on(const at::Tensor& leaf);

  struct State;

 private:
  std::shared_ptr<State> state_;
  int exceptions_;
};

}  // namespace ampengine::detail
