#pragma once

#include <torch/optim/optimizer.h>

#include <array>
#include <cstdint>
#include <optional>

namespace ampengine::detail {

/// Warns, once each, of two slips after which a loop would run on and learn little or nothing.
class GradientWatch {
 public:
  /// Warns if the very first backward pass reached none of the optimizer's parameters.
  void after_backward(const torch::optim::Optimizer& optimizer, bool scaled);
  /// Warns if the gradients were edited, as clipping does, while they were multiplied by a loss
  /// scale.
  void before_update(const torch::optim::Optimizer& optimizer);
  /// The gradients of the last backward pass are dropped.
  void forget() { after_backward_.reset(); }

 private:
  struct Seen {
    const void* gradient = nullptr;
    std::uint32_t version = 0;
  };
  /// Only the first and last gradient are watched: clipping changes all, and so changes these.
  using Ends = std::array<Seen, 2>;
  static std::optional<Ends> ends_of(const torch::optim::Optimizer& optimizer);

  std::optional<Ends> after_backward_;
  bool had_backward_ = false;
  bool warned_of_edit_ = false;
};

}  // namespace ampengine::detail
