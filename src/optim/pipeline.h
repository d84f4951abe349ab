#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "ampengine/optim/step_result.h"
#include "optim/masters.h"
#include "optim/param_table.h"
#include "optim/parameters.h"

namespace ampengine::detail {

/// Both parts are on the device, so that a CUDA graph follows their changes.
struct AttachedSchedule {
  DeviceValue<kernels::ScheduleOptions> rule;  ///< It starts as a constant factor of 1.
  DeviceValue<std::int64_t> position;
};

struct StepSettings {
  /// Null: nothing is unscaled and nothing is skipped.
  DeviceValue<kernels::LossScaleState>* scaler = nullptr;
  AttachedSchedule* schedule = nullptr;
  std::optional<double> max_norm = std::nullopt;
  /// What the gradients are divided by besides the loss scale.
  double divisor = 1;
  Masters* masters = nullptr;
  /// Other ranks hold other parts of the model, and the norm and the skip are decided with them.
  bool across_ranks = false;
  /// A stock optimizer is clipped by LibTorch's own function, to match a hand-written loop.
  bool exact_clipping = false;
  /// Set for an optimizer that evaluates the loss itself. It was called once already, and gave
  /// `first_loss`.
  std::function<at::Tensor()> closure = nullptr;
  at::Tensor first_loss = {};
};

/// The step, for one optimizer: scan the gradients, decide on the device, update. Every mode is a
/// setting of it.
class Pipeline {
 public:
  /// Unscales in place. The next `step` takes the gradients as unscaled, and skips if this found
  /// an overflow, whatever was done to the gradients since.
  /// With masters the gradients become fp32, as 16 bits could not hold them.
  void unscale(torch::optim::Optimizer& optimizer, const StepSettings& settings);

  StepResult step(torch::optim::Optimizer& optimizer, const StepSettings& settings);

  /// From here on, gradients are scaled again.
  void end_round();

  [[nodiscard]] bool unscaled() const { return unscaled_; }
  /// Whether this round met any gradient.
  [[nodiscard]] bool scanned() const { return unscale_scanned_ || step_scanned_; }
  /// Whether a CUDA graph holds addresses of this pipeline's memory.
  [[nodiscard]] bool captured() const { return captured_; }
  /// Whether this round skipped, as far as the host knows without waiting.
  [[nodiscard]] bool known_to_skip() const;

  /// For each of `parameters()`. Waits for the GPU.
  [[nodiscard]] std::vector<kernels::OverflowCount> blame() const;
  void forget_overflows();
  [[nodiscard]] const std::vector<at::Tensor>& parameters() const { return parameters_.tensors(); }

 private:
  /// Returns whether there is anything to decide.
  bool load(ParamTable& table, StepTensors& tensors, const StepSettings& settings) const;
  /// Throws if a CUDA graph is being captured, and its replays would not do what this step does.
  void require_replayable(const torch::optim::Optimizer& optimizer,
                          const StepSettings& settings) const;
  void decide(ParamTable& table, const StepSettings& settings, double lamb_max_norm);
  void step_fused(torch::optim::Optimizer& optimizer, const StepSettings& settings);
  void step_stock(torch::optim::Optimizer& optimizer, const StepSettings& settings);
  /// Leaves a stock optimizer's gradients unscaled and clipped, unless the decision is to skip.
  std::optional<kernels::StepDecision> prepare_gradients(const StepSettings& settings);
  /// Returns false, with everything as it was, if a later evaluation was not finite.
  bool step_with_closure(torch::optim::Optimizer& optimizer, const StepSettings& settings,
                         MastersInPlace& masters);

  ParameterList parameters_;
  // Two sets, so that calling `unscale` every step does not make each re-send its tables.
  ParamTable unscale_batches_;
  ParamTable step_batches_;
  DeviceDecision decision_;
  DeviceDecision go_ahead_;  ///< Never written: take the gradients as they are.
  std::shared_ptr<const Readback> result_;
  std::uint64_t unscale_capture_ = 0;  ///< The CUDA graph capture that `unscale` was called in.
  bool unscaled_ = false;
  bool unscale_scanned_ = false;
  bool step_scanned_ = false;
  bool captured_ = false;
};

}  // namespace ampengine::detail
