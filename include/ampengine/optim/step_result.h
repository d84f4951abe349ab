#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <utility>

namespace ampengine {
namespace detail {
class Readback;
}

/// What one `step()` did. It keeps that step's values. With a fused optimizer on a GPU, reading
/// one of them waits for the step; `step()` itself does not.
class StepResult {
 public:
  /// Neither stepped nor skipped: there was no gradient, or the accumulation window goes on.
  StepResult() = default;
  explicit StepResult(std::shared_ptr<const detail::Readback> decision)
      : decision_(std::move(decision)) {}
  StepResult(const StepResult& result, at::Tensor loss)
      : decision_(result.decision_), loss_(std::move(loss)) {}

  /// Whether the weights were updated.
  [[nodiscard]] bool stepped() const;
  /// Whether a gradient was not finite, so that weights and optimizer state stayed as they were.
  /// With `update_in_backward` only those of that parameter did, and the others were updated.
  [[nodiscard]] bool skipped() const;
  /// The L2 norm of all gradients, before `max_norm` clips them.
  [[nodiscard]] double grad_norm() const;
  /// What the closure returned; undefined without one.
  [[nodiscard]] at::Tensor loss() const { return loss_; }

 private:
  std::shared_ptr<const detail::Readback> decision_;
  at::Tensor loss_;
};

}  // namespace ampengine
