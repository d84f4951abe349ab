#pragma once

#include <torch/optim/optimizer.h>

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "hooks/gradient_hooks.h"
#include "hooks/own_step_watch.h"
#include "step/gradient_marks.h"
#include "step/loss_scale.h"

namespace ampengine::detail {

/// Knows which loss scale an optimizer's gradients are multiplied by. In the usual loop that is the
/// present one. It is another if the last update's gradients were not cleared, if the scale was
/// loaded or replaced since backward, and after a plain `loss.backward()`.
class GradientScale {
 public:
  /// While one lives, backward passes are those of an `AMPOptimizer`, and so rightly scaled.
  struct ScaledBackward {
    ScaledBackward();
    ~ScaledBackward();
    ScaledBackward(const ScaledBackward&) = delete;
    ScaledBackward& operator=(const ScaledBackward&) = delete;
  };

  explicit GradientScale(const torch::optim::Optimizer& optimizer);

  /// From now on, notes backward passes that reach these parameters from an unscaled loss.
  void observe(const std::vector<at::Tensor>& parameters, const LossScale& scale);
  /// Whether any gradient still holds something from such a pass. If so, it waits for the GPU.
  [[nodiscard]] bool has_unscaled();
  /// Throws if so, unless the user may have scaled the loss by hand.
  void require_scaled(const LossScale& scale, bool adds_scaled, const char* call);
  /// Throws if the last update's gradients are left, and that update or the next is a mean over
  /// batches or tokens, of which they would be no part.
  void require_cleared(bool next_is_mean, const char* call);
  /// Multiplies the gradients by whatever brings them to the present scale.
  void follow(LossScale& scale);

  // What happens to the gradients, in the order of a step.
  static void before_backward(const at::Tensor& scaled, const std::vector<at::Tensor>& parameters,
                              const LossScale& scale);
  void after_backward(const std::vector<at::Tensor>& parameters, LossScale& scale);
  void before_unscaling(LossScale& scale, bool is_mean);
  void after_unscaling() { carried_.reset(); }
  void after_update(const std::vector<at::Tensor>& parameters);
  void after_clearing();

 private:
  enum class Origin : std::uint8_t {
    kUnknown,   ///< There are none, or the user has set them, and they count as rightly scaled.
    kBackward,  ///< For the next update.
    kLeftOver,  ///< Those in `marks_` that are unchanged are from the last update.
  };
  void on_gradient(const at::Tensor& parameter);
  /// `stepping` is null for one of LibTorch's optimizers, of which only a write is seen.
  void before_own_step(const torch::optim::Optimizer* stepping);
  /// Throws `std::logic_error`, or warns once if the user may have applied the scale.
  void object(const std::string& text, bool may_be_right);
  void forget_origin();

  const torch::optim::Optimizer* optimizer_;
  Origin origin_ = Origin::kUnknown;
  at::Tensor carried_;  ///< The `LossScale::value` that the gradients have. Undefined: 1.
  std::vector<GradientMark> marks_;
  bool was_mean_ = false;
  bool warned_ = false;

  std::shared_ptr<const LossScale::Uses> uses_;
  std::vector<at::Tensor> observed_;
  std::atomic<bool> arrived_ = false;  ///< A backward pass has come since the last update.
  std::mutex mutex_;                   ///< Backward has a thread for each device.
  std::unordered_map<const void*, GradientMark> unscaled_;
  std::shared_ptr<GradientListener> observer_;
  OwnStepWatch own_step_;
  std::list<OwnStepWatch> member_steps_;  ///< Of joined optimizers.
};

}  // namespace ampengine::detail
