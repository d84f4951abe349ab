#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "kernels/decide.h"
#include "optim/state_reader.h"
#include "runtime/device_memory.h"
#include "step/backward_pass.h"

namespace ampengine::detail {

/// All that a loss scale saves.
struct LossScaleSnapshot {
  kernels::LossScaleOptions options;
  std::int64_t max_skipped_steps = 0;
  bool enabled = false;
  kernels::LossScaleState state;

  /// Throws if an option, or `scale`, is out of range.
  void check(double scale, const char* call) const;
  void write(const std::string& prefix, StateDict& to) const;
  /// This snapshot with the saved state loaded over it.
  [[nodiscard]] LossScaleSnapshot after_loading(const std::string& prefix, StateReader& from) const;
};

/// The loss scale and its counters. They move to the GPU with the first loss that is there, and
/// only kernels change them, so the host need not wait for them.
class LossScale {
 public:
  explicit LossScale(const LossScaleSnapshot& start);

  /// `caller` is the step whose `backward` is about to run on the result, if any.
  [[nodiscard]] at::Tensor scale(const at::Tensor& loss, GradientOwner* caller = nullptr);
  /// Chooses the next scale, if `scanned` says that a step has looked at gradients. Returns 0, or
  /// how many steps in a row were skipped once that has reached `max_skipped_steps`.
  [[nodiscard]] std::int64_t update(bool scanned);

  [[nodiscard]] bool enabled() const { return start_.enabled; }
  /// From now on the scale comes off inside each backward pass. Throws if a gradient may have it.
  void serve_wrapper();
  [[nodiscard]] bool serves_wrapper() const { return serves_wrapper_; }
  /// Whether `.grad` is multiplied by the scale, as PyTorch's contract for a `GradScaler` has it.
  [[nodiscard]] bool stays_on_gradients() const { return enabled() && !serves_wrapper_; }
  /// Throws if backward has given these weights gradients, although no loss ever was scaled.
  void require_used(const std::vector<at::Tensor>& weights) const;
  /// From now on, logs each change of the scale: on a GPU, once the host has heard of it.
  void log_changes() { logged_scale_ = state_.read().scale; }

  [[nodiscard]] c10::Device device() const { return state_.device(); }
  [[nodiscard]] DeviceValue<kernels::LossScaleState>& state() { return state_; }
  /// Waits for the GPU.
  [[nodiscard]] LossScaleSnapshot snapshot() const;
  void restore(const LossScaleSnapshot& snapshot);

 private:
  void log_scales();
  std::int64_t stuck_steps();

  LossScaleSnapshot start_;  ///< As it was made or loaded. Its `state` is not kept up to date.
  DeviceValue<kernels::LossScaleState> state_;
  DeviceValue<kernels::LossScaleOptions> options_;
  std::optional<Readback> earlier_state_;
  std::optional<float> logged_scale_;
  std::deque<Readback> unlogged_;
  bool never_used_;
  bool in_use_ = false;  ///< A loss has been scaled since the last `update`.
  bool serves_wrapper_ = false;
  std::int64_t version_ = 0;  ///< Grows whenever the scale may have changed.
};

}  // namespace ampengine::detail
