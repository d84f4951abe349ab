// The state that copies of a `GradScaler`, or of an `AMPOptimizer`, share.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "ampengine/amp/amp_optimizer.h"
#include "step/step.h"

namespace ampengine::detail {

/// Skipping a step protects the weights, and the norms protect their statistics. But a forward that
/// overflowed may have written to a buffer of the user's own. This refuses to go on with that.
class BufferWatch {
 public:
  explicit BufferWatch(std::shared_ptr<torch::nn::Module> model);

  /// Throws if a buffer has come to hold NaN or +inf. Masks hold -inf. It waits for the GPU.
  void check() const;
  void note_forward();

 private:
  [[nodiscard]] std::set<std::string> find_spoilt() const;

  std::shared_ptr<torch::nn::Module> model_;
  std::set<std::string> spoilt_at_start_;
  std::atomic<bool> trained_ = false;
};

/// A loss scale, and the step of each optimizer that uses it.
struct GradScalerImpl {
  explicit GradScalerImpl(const GradScalerOptions& options);

  Step& step_of(torch::optim::Optimizer& optimizer, const char* call);
  /// Call for each new loss: it resets any step whose update threw, as new gradients are scaled.
  void drop_failed_steps() const;
  /// Updates the loss scale, which ends every optimizer's step.
  void update();
  /// Waits for the GPU.
  [[nodiscard]] std::vector<std::string> last_overflow() const;

  /// Throws if some gradients are unscaled, or an update of the scale is due.
  void require_between_steps(const char* call) const;
  void restore(const LossScaleSnapshot& snapshot);

  std::shared_ptr<LossScale> scale;
  /// By optimizer. One that no `AMPOptimizer` holds is dropped after an update without it.
  std::map<const void*, std::shared_ptr<Step>> steps;
  std::shared_ptr<torch::nn::Module> model;  ///< It names parameters. It may be null.
};

class AMPOptimizerImpl {
 public:
  /// `model` may be null.
  AMPOptimizerImpl(OptimizerRef optimizer, std::optional<c10::ScalarType> dtype,
                   const AMPOptions& options, bool update_in_backward,
                   std::shared_ptr<torch::nn::Module> model, const char* call);
  ~AMPOptimizerImpl();
  AMPOptimizerImpl(const AMPOptimizerImpl&) = delete;
  AMPOptimizerImpl& operator=(const AMPOptimizerImpl&) = delete;

  [[nodiscard]] Step& step() const { return *step_; }
  [[nodiscard]] GradScaler& scaler() { return scaler_; }
  /// Call before the step's calls: it joins the scaler first, if the user has assigned another.
  Step& joined_step();
  /// Call after each call that may end a step. Returns its argument.
  StepResult update_scale_if_done(StepResult result = {});

  [[nodiscard]] StateDict state(Copy copy, const char* call);
  /// Checks `from` and changes nothing. The function that it returns loads it.
  /// `with_masters`: the weights that are loaded with it have masters.
  [[nodiscard]] Commit prepare_load(StateReader& from, bool with_masters = false);
  [[nodiscard]] PrecisionReport precision_report();
  [[nodiscard]] const std::shared_ptr<torch::nn::Module>& model() const { return model_; }

 private:
  /// For the loss scale, the schedule and the window.
  [[nodiscard]] Commit prepare_own_load(StateReader& from);

  GradScaler scaler_;
  GradScaler joined_ = scaler_;  ///< The one that lists `step_`.
  std::shared_ptr<Step> step_;
  std::shared_ptr<torch::nn::Module> model_;
  std::optional<BufferWatch> buffers_;
  std::shared_ptr<AMPOptimizerImpl*> self_ =
      std::make_shared<AMPOptimizerImpl*>(this);  ///< For `OptimizerLink`.
};

}  // namespace ampengine::detail
