#pragma once

#include <deque>
#include <unordered_map>

#include "hooks/replay_reads.h"
#include "optim/fused_options.h"
#include "step/step.h"

namespace ampengine::detail {

/// The step with `NaiveAMPOptions::update_in_backward`. `backward` updates each parameter as soon
/// as its gradient is whole, and frees that gradient; `step` only reports. A gradient that is not
/// finite leaves only its own parameter as it was.
class InBackwardStep final : public Step {
 public:
  /// Throws, naming the cause, unless each parameter can be updated by itself.
  InBackwardStep(const OptimizerRef& optimizer, const StepOptions& options,
                 const std::shared_ptr<LossScale>& scale,
                 const std::shared_ptr<torch::nn::Module>& model, const char* call);

  void zero_grad(bool set_to_none) override;
  void backward(const at::Tensor& loss, std::optional<double> weight, bool retain_graph) override;
  void unscale() override;
  StepResult step(const std::function<at::Tensor()>& closure) override;
  StepResult flush() override { return phase() == Phase::kIdle ? StepResult() : step(nullptr); }
  [[nodiscard]] StateDict state(Copy copy, const char* call) override;
  [[nodiscard]] Commit prepare_load(StateReader& from) override;

 private:
  /// A parameter's own small step.
  struct Single {
    FusedGroup group = {};
    std::optional<FusedOptions> options;  ///< Its group's, as they were when the step began.
    ParamTable table;
  };

  void require_no_update_begun(const char* call) const;
  /// Starts a step. It checks all that it can, so that an error comes before any update.
  void begin(const char* call);
  void update_as_gradients_come(const at::Tensor& loss);
  void update_one(std::size_t index);

  ReplayReads::Wanted replay_reads_;
  std::unordered_map<const void*, std::size_t> places_;
  std::deque<Single> singles_;
  std::vector<bool> done_;
  std::vector<at::Tensor> totals_;  ///< The sums over each gradient of this step.
  ParamTable whole_;                ///< It has no rows, and only decides on those sums.
  bool sampling_ = false;
};

}  // namespace ampengine::detail
