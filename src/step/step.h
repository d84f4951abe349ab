#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "ampengine/optim/optimizer_ref.h"
#include "ampengine/optim/step_result.h"
#include "optim/step_schedule.h"
#include "optim/updater.h"
#include "step/checks.h"
#include "step/loss_scale.h"
#include "step/reducer.h"

namespace ampengine::detail {

struct StepOptions {
  std::optional<c10::ScalarType> dtype = std::nullopt;
  std::optional<double> max_norm = std::nullopt;
  std::int64_t accumulation_steps = 1;
  DataParallelOptions data_parallel = {.enabled = false};
};

/// One optimizer's training step. Several steps may share a loss scale, which their caller updates.
class Step : public GradientOwner {
 public:
  /// `model` may be null. `call` is for messages.
  Step(OptimizerRef optimizer, const StepOptions& options, std::shared_ptr<LossScale> scale,
       const std::shared_ptr<torch::nn::Module>& model, const char* call);

  // `AMPOptimizer`'s calls. `closure` may be empty.
  virtual void zero_grad(bool set_to_none);
  virtual void backward(const at::Tensor& loss, std::optional<double> weight, bool retain_graph);
  virtual void unscale();
  virtual StepResult step(const std::function<at::Tensor()>& closure);
  virtual StepResult flush();
  /// Call when the loss scale has been updated, or to drop a failed step.
  void reset();

  Blend begin_pass(PassKind kind) override;
  at::Tensor find_overflow() override;
  void end_pass(PassKind kind, const at::Tensor& overflowed) override;

  // Between updates. In step_state.cpp.
  /// Sharded state comes as placeholders without values. A copy is whole, so all ranks must ask.
  [[nodiscard]] virtual StateDict state(Copy copy, const char* call);
  /// Checks a saved schedule and accumulation window, and returns the function that loads them.
  [[nodiscard]] virtual Commit prepare_load(StateReader& from);
  /// `checked` is called once the parameter is known to be fit for a change.
  void change_rows(const at::Tensor& parameter, const std::function<RowChange()>& checked,
                   const char* call);
  /// Lets a wrapper's scale serve this step from now on.
  void use_scale(std::shared_ptr<LossScale> scale);

  [[nodiscard]] Phase phase() const { return grads_.phase(); }
  /// Whether this step has found any gradient since `reset`.
  [[nodiscard]] bool scanned() const { return scanned_; }
  /// Whether a CUDA graph holds addresses of this object's memory.
  [[nodiscard]] bool captured() const { return captured_; }
  /// Whether the step was skipped, as far as the host knows without waiting.
  [[nodiscard]] bool known_to_skip() const;

  [[nodiscard]] const LossScale& scale() const override { return *scale_; }
  [[nodiscard]] const std::vector<at::Tensor>& weights() const override {
    return params_.weights();
  }
  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  [[nodiscard]] const StepOptions& options() const { return options_; }
  [[nodiscard]] ParamStore& params() { return params_; }
  [[nodiscard]] StepSchedule& schedule() { return schedule_; }
  [[nodiscard]] std::optional<PrecisionWatch>& precision() { return checks_.precision; }

 protected:
  [[nodiscard]] DecisionOptions decision_for(kernels::Purpose purpose);
  StepResult end_update(std::shared_ptr<const Readback> decision);

  OptimizerRef optimizer_;
  StepOptions options_;
  std::shared_ptr<LossScale> scale_;
  ParamStore params_;
  GradState grads_;
  Checks checks_;
  StepSchedule schedule_;

 private:
  /// Returns false if there is nothing to update with.
  bool close(bool with_batch, Reducer::Reader reader);
  StepResult update(bool with_batch, const Updater::Closure& closure = {});
  void check_and_unscale();
  void recover_from_failed_pass(const std::vector<GradientMark>& before);
  /// The CUDA graph capture that is going on, or 0.
  [[nodiscard]] std::uint64_t capture() const;

  Updater updater_;
  std::unique_ptr<Reducer> reducer_;
  std::shared_ptr<const Readback> result_;
  bool scanned_ = false;
  bool captured_ = false;
};

}  // namespace ampengine::detail
