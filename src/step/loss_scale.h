#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "kernels/decide.h"
#include "optim/state_reader.h"
#include "runtime/device_memory.h"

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

  /// What the user has done with the scale since its last update.
  struct Uses {
    std::atomic<bool> handed_out = false;  ///< In a loss from `GradScaler::scale`.
    std::atomic<bool> read = false;        ///< By `GradScaler::get_scale`.
    /// In the gradient of a tensor that is no parameter, from which a plain backward may go on.
    std::atomic<bool> passed_on = false;
  };

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss);
  /// A copy of the scale on its device, which is the same tensor until the scale may have changed.
  /// Undefined if scaling is off.
  [[nodiscard]] const at::Tensor& value();
  /// Chooses the next scale, if `scanned` says that a step has looked at gradients. Returns 0, or
  /// how many steps in a row were skipped once that has reached `max_skipped_steps`.
  [[nodiscard]] std::int64_t update(bool scanned);

  [[nodiscard]] bool enabled() const { return start_.enabled; }
  /// Whether a loss has been scaled since the last `update`.
  [[nodiscard]] bool in_use() const { return in_use_; }
  [[nodiscard]] bool was_used() const { return was_used_; }
  /// Whether a CUDA graph scales a loss or updates the scale.
  [[nodiscard]] bool in_graph() const { return in_graph_; }
  [[nodiscard]] const std::shared_ptr<Uses>& uses() const { return uses_; }
  /// Warns, once, if gradients are being unscaled although no loss ever was scaled.
  void warn_if_never_used();
  /// From now on, logs each change of the scale: on a GPU, once the host has heard of it.
  void log_changes() { logged_scale_ = state_.read().scale; }

  [[nodiscard]] c10::Device device() const { return state_.device(); }
  [[nodiscard]] kernels::LossScaleState* state_on(c10::Device device) { return state_.on(device); }
  /// Waits for the GPU.
  [[nodiscard]] LossScaleSnapshot snapshot() const;
  void restore(const LossScaleSnapshot& snapshot);

 private:
  [[nodiscard]] at::Tensor copy_on(c10::Device device) const;
  void log_scales();
  std::int64_t stuck_steps();

  LossScaleSnapshot start_;  ///< As it was made or loaded. Its `state` is not kept up to date.
  DeviceValue<kernels::LossScaleState> state_;
  DeviceValue<kernels::LossScaleOptions> options_;
  std::optional<Readback> earlier_state_;
  std::optional<float> logged_scale_;
  std::deque<Readback> unlogged_;
  bool never_used_;
  bool in_use_ = false;
  bool was_used_ = false;
  bool in_graph_ = false;
  at::Tensor value_;
  std::shared_ptr<Uses> uses_ = std::make_shared<Uses>();
};

}  // namespace ampengine::detail
