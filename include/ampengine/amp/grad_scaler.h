#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "ampengine/optim/optimizer_ref.h"
#include "ampengine/optim/state_dict.h"
#include "ampengine/optim/step_result.h"

namespace ampengine {
class GradScaler;
namespace detail {
struct GradScalerImpl;
class AMPOptimizerImpl;
GradScalerImpl& impl_of(const GradScaler& scaler);
}  // namespace detail

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  /// Clean steps in a row before the scale grows. Unset: 2000.
  std::optional<std::int64_t> growth_interval = std::nullopt;
  /// Overflows, since the scale last grew, before it starts to fall. Unset: 1.
  std::optional<std::int64_t> hysteresis = std::nullopt;
  double min_scale = 0x1p-14;
  double max_scale = 0x1p24;
  /// Unset: on for a scaler alone and for fp16, off for bf16 and fp32. Off, the scale is 1, and
  /// steps with a non-finite gradient are still skipped.
  std::optional<bool> enabled = std::nullopt;
  /// Off: the scale stays at `init_scale`.
  bool dynamic = true;
  /// Skipped steps in a row, with a scale that cannot fall, before `std::runtime_error`.
  std::int64_t max_skipped_steps = 100;
};

/// Loss scaling, in PyTorch's order: `scale(loss).backward()`, then for each optimizer `unscale_`
/// at most once and `step`, then one `update`. Optimizers are passed by reference or `shared_ptr`.
/// Copies share one state. The scaler of an `AMPOptimizer` takes its scale off inside backward, so
/// that no `.grad` has it.
class GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});
  GradScaler(const GradScaler& other) : impl_(other.impl_) {}
  /// Assigned to `AMPOptimizer::scaler()`, `other` becomes that optimizer's scaler.
  GradScaler& operator=(const GradScaler& other);
  ~GradScaler() = default;

  /// The loss times the scale, in at least fp32.
  [[nodiscard]] at::Tensor scale(const at::Tensor& loss);
  /// Divides the optimizer's gradients by the scale, in place. Needed only to read or edit them.
  void unscale_(const detail::OptimizerRef& optimizer);
  /// Updates the weights with the unscaled gradients, unless one of them is not finite.
  StepResult step(const detail::OptimizerRef& optimizer);
  /// Chooses the next scale. Throws `std::runtime_error` after `max_skipped_steps`.
  void update();

  /// Waits for the GPU, where the scale is on one.
  [[nodiscard]] double get_scale() const;
  [[nodiscard]] bool is_enabled() const;

  /// The scale, its counters and the options.
  [[nodiscard]] StateDict state_dict() const;
  /// `enabled` is never loaded, and the scale only passes from an enabled scaler to another.
  void load_state_dict(const StateDict& state);

 private:
  friend detail::GradScalerImpl& detail::impl_of(const GradScaler& scaler);
  friend class detail::AMPOptimizerImpl;

  std::shared_ptr<detail::GradScalerImpl> impl_;
  bool in_wrapper_ = false;
};

}  // namespace ampengine
