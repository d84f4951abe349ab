// `NaiveAMPOptions::update_in_backward`: each parameter has a step of its own, inside backward.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "hooks/replay_reads.h"
#include "optim/param_table.h"
#include "optim/weight_average.h"
#include "step/loss_scale.h"
#include "step/precision_watch.h"
#include "step/step_schedule.h"

namespace ampengine::detail {

/// Scans and updates a parameter as soon as its gradient is whole, and frees that gradient. A
/// gradient that is not finite leaves only its own parameter as it was.
class BackwardUpdate {
 public:
  /// The parts of the step that it works with. The last three may be null.
  struct Parts {
    torch::optim::Optimizer* optimizer;
    LossScale* scale;
    StepSchedule* schedule;
    Masters* masters;
    WeightAverage* average;
    PrecisionWatch* precision;
  };

  /// Throws, naming the cause, unless each parameter can be updated by itself.
  static void require_possible(const torch::optim::Optimizer& optimizer, const LossScale& scale,
                               const char* call);

  /// Starts a step. It checks all that it can, so that an error comes before any update.
  void begin(const Parts& parts, const char* call);
  void backward(const Parts& parts, const at::Tensor& loss);
  /// Updates the parameters whose gradients came another way, and decides what the step reports.
  /// Returns false if no parameter had a gradient.
  bool finish(const Parts& parts, DeviceDecision& decision);

  /// Whether this step has used up a gradient of the parameter, or of any.
  [[nodiscard]] bool reached(const at::Tensor& parameter) const;
  [[nodiscard]] bool reached_any() const { return !totals_.empty(); }

  /// As `ParamTable`'s.
  void add_overflows(std::vector<kernels::OverflowCount>& sum) const;
  void forget_overflows();

 private:
  /// A parameter's own small step.
  struct Single {
    torch::optim::Optimizer* member = nullptr;  ///< Of joined optimizers, the one that has it.
    std::optional<FusedOptions> options;
    ParamTable table;
    DeviceDecision decision;
    bool done = false;
  };
  void update(const Parts& parts, std::size_t index);
  [[nodiscard]] kernels::DecisionInputs inputs_for(const Parts& parts,
                                                   DeviceDecision& decision) const;

  ReplayReads::Wanted replay_reads_;
  std::vector<at::Tensor> parameters_;
  std::unordered_map<const void*, std::size_t> places_;
  std::deque<Single> singles_;
  std::vector<at::Tensor> totals_;  ///< The sums over each gradient of this step.
  ParamTable all_;                  ///< Has no rows: it only decides on those sums.
  c10::Device device_ = c10::kCPU;  ///< Where the decisions are made.
  bool sampling_ = false;
};

}  // namespace ampengine::detail
