#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "ampengine/amp/grad_scaler.h"
#include "optim/pipeline.h"
#include "optim/state_reader.h"

namespace ampengine::detail {

/// `GradScalerOptions`, checked and with every default filled in.
struct ScalerConfig {
  kernels::LossScaleOptions rule;
  std::int64_t max_skipped_steps = 0;
  bool enabled = false;
};

/// What a scaler saves.
struct ScalerSnapshot {
  ScalerConfig config;
  kernels::LossScaleState state;
};

ScalerSnapshot initial_scaler(const GradScalerOptions& options);
void write_scaler(const ScalerSnapshot& snapshot, const std::string& prefix, StateDict& to);
/// What `present` becomes by loading. Throws if the saved values are out of range.
ScalerSnapshot read_scaler(const ScalerSnapshot& present, const std::string& prefix,
                           StateReader& from);

/// The work behind `GradScaler` and `AMPOptimizer`. A round lasts from one `update` to the next.
class Scaler {
 public:
  /// Gives a parameter's name for messages, or an empty string.
  using Namer = std::function<std::string(const at::Tensor&)>;

  explicit Scaler(const ScalerSnapshot& start);

  /// Says that this optimizer's `AMPOptimizer` calls `update` as part of each step.
  void set_owner(const torch::optim::Optimizer& optimizer) { owner_ = &optimizer; }
  void set_namer(Namer namer) { namer_ = std::move(namer); }
  /// While on, the owner's gradients are sums or weighted, and only its own step can undo that.
  void set_in_window(bool on) { in_window_ = on; }
  void require_outside_window(const char* call) const;
  /// From now on, logs each change of the scale: on a GPU, once the host has heard of it.
  void log_changes() { logged_scale_ = state_.read().scale; }

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss);
  void unscale(torch::optim::Optimizer& optimizer, StepSettings settings);
  StepResult step(torch::optim::Optimizer& optimizer, StepSettings settings);
  void update();

  [[nodiscard]] bool enabled() const { return config_.enabled; }
  /// Of the CUDA graph capture that its steps are being recorded into, or 0.
  [[nodiscard]] std::uint64_t capture_id() const;
  /// Whether the optimizer's gradients were unscaled, or it was stepped, in this round.
  [[nodiscard]] bool in_round(const torch::optim::Optimizer& optimizer) const;
  [[nodiscard]] bool known_to_skip(const torch::optim::Optimizer& optimizer) const;
  /// These two wait for the GPU.
  [[nodiscard]] std::vector<std::string> last_overflow() const;
  [[nodiscard]] std::vector<kernels::OverflowCount> blame(
      const torch::optim::Optimizer& optimizer) const;

  [[nodiscard]] ScalerSnapshot snapshot() const {
    return {.config = config_, .state = state_.read()};
  }
  /// Throws `std::logic_error` within a round, whose gradients belong to the present scale.
  void require_between_rounds(const char* call) const;
  void restore(const ScalerSnapshot& snapshot);

 private:
  struct Record {
    Pipeline pipeline;
    bool stepped = false;
    bool failed = false;  ///< The optimizer threw, and its gradients may be unscaled.
    [[nodiscard]] bool in_round() const { return stepped || pipeline.unscaled(); }
  };

  Record& record_for(const torch::optim::Optimizer& optimizer, const char* call);
  [[nodiscard]] bool any_in_round() const;
  void check_progress();
  void log_scales();
  [[nodiscard]] std::string overflowed_names() const;

  ScalerConfig config_;
  DeviceValue<kernels::LossScaleState> state_;
  DeviceValue<kernels::LossScaleOptions> rule_;  ///< A copy of `config_.rule`, for the kernel.
  Namer namer_;
  /// The keys are never followed. A record is dropped after a round in which it took no part.
  std::map<const void*, Record> records_;
  std::optional<Readback> progress_;
  std::optional<float> logged_scale_;
  std::deque<Readback> unlogged_;
  bool expects_scaled_loss_ = false;
  bool scaled_this_round_ = false;
  bool in_window_ = false;
  const void* owner_ = nullptr;
};

}  // namespace ampengine::detail
