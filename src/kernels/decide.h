// The scalar part of a step: skip or not, the factor on the gradients, the schedule and the next
// loss scale.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/tables.h"

namespace ampengine::kernels {

struct LossScaleState {
  float scale = 1;         ///< First, so that the state can be viewed as a float tensor.
  bool found_inf = false;  ///< Whether a gradient has overflowed since the scale's last update.
  std::int64_t clean_steps = 0;  ///< Since the last overflow or growth.
  std::int64_t overflows_since_growth = 0;
  std::int64_t stuck_steps = 0;  ///< Skipped in a row, with a scale that could not fall.
  std::int64_t skipped_steps = 0;
};

struct LossScaleOptions {
  double growth_factor = 1;
  double backoff_factor = 1;
  double min_scale = 1;
  double max_scale = 1;
  std::int64_t growth_interval = 1;
  std::int64_t hysteresis = 1;
  bool dynamic = false;
};

struct ScheduleOptions {
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  double floor = 0;
  const double* factors = nullptr;  ///< If not null, one for each of the `total_steps`.
  bool cosine = false;
};

/// Why the gradients were scanned. Only an update reads a noted overflow for good, and clears it.
enum class Purpose : std::uint8_t {
  kUpdate,
  kUnscale,
  kNote,  ///< After a backward pass, whose batch may yet be given up. The scale hears nothing.
};

/// The values of `DecisionInputs::noted`. With `kCounted`, the parameters to blame are known.
inline constexpr float kNoted = 1, kCounted = 2;

/// A CUDA graph keeps these fields as they were at its capture, but reads anew what they point to.
struct DecisionInputs {
  const Sums* totals = nullptr;  ///< One for each device.
  std::int64_t total_count = 0;
  StepDecision* decision = nullptr;
  LossScaleState* scaler = nullptr;  ///< Null: nothing is unscaled and nothing is skipped.
  const ScheduleOptions* schedule = nullptr;
  std::int64_t* position = nullptr;  ///< The schedule's. Null: no schedule.
  double max_norm = HUGE_VAL;        ///< Clips as `clip_grad_norm_` does.
  double max_grad_norm = HUGE_VAL;   ///< LAMB's own clip, which comes after that.
  /// Optional. Above 0 if a gradient has overflowed, whatever has been done to it since.
  float* noted = nullptr;
  Purpose purpose = Purpose::kUpdate;
  bool scaled = false;         ///< The gradients are multiplied by the loss scale.
  bool keep_position = false;  ///< The schedule is read, but does not advance.
};

AMPENGINE_INLINE double schedule_factor(const ScheduleOptions& options, std::int64_t step) {
  if (options.factors != nullptr)
    return options.factors[step < options.total_steps ? step : options.total_steps - 1];
  if (step < options.warmup_steps) {
    return static_cast<double>(step + 1) / (static_cast<double>(options.warmup_steps) + 1);
  }
  if (options.total_steps <= options.warmup_steps) return 1;
  if (step >= options.total_steps) return options.floor;
  const auto length = static_cast<double>(options.total_steps - options.warmup_steps);
  const double left = static_cast<double>(options.total_steps - step) / length;
  if (!options.cosine) return options.floor + (1 - options.floor) * left;
#ifdef __CUDA_ARCH__
  const double wave = cospi(left);  // cos() would need a stack frame for huge arguments
#else
  const double wave = cos(M_PI * left);
#endif
  return options.floor + (1 - options.floor) * (1 - wave) / 2;
}

/// Whether any element is NaN, infinite, or too large for its type once unscaled.
AMPENGINE_INLINE bool overflows(const Sums& sums, double inv_scale) {
  const bool fine = sums.squares >= 0 && sums.peak * inv_scale <= 1;  // NaN fails both
  return !fine;
}

AMPENGINE_INLINE double clip_factor(double norm, double max_norm) {
  const double factor = max_norm / (norm + 1e-6);
  return factor < 1 ? factor : 1;
}

AMPENGINE_INLINE void decide(const DecisionInputs& in) {
  Sums total;
  for (std::int64_t i = 0; i < in.total_count; ++i) total = merge(total, in.totals[i]);

  StepDecision decision;
  if (in.scaler != nullptr) {
    if (in.scaled) decision.inv_scale = 1 / static_cast<double>(in.scaler->scale);
    const float noted = in.noted != nullptr ? *in.noted : 0;
    decision.found_inf = noted > 0 || overflows(total, decision.inv_scale);
    if (decision.found_inf && noted < kCounted) decision.skip_number = in.scaler->skipped_steps + 1;
    if (decision.found_inf && in.purpose != Purpose::kNote) in.scaler->found_inf = true;
    if (in.noted != nullptr)
      *in.noted = decision.found_inf && in.purpose != Purpose::kUpdate ? kCounted : 0;
  }
  decision.grad_norm = sqrt(total.squares) * decision.inv_scale;

  double clip = clip_factor(decision.grad_norm, in.max_norm);
  if (decision.grad_norm * clip > in.max_grad_norm) clip = in.max_grad_norm / decision.grad_norm;
  decision.grad_factor = decision.inv_scale * clip;

  if (in.position != nullptr) {
    decision.lr_factor = schedule_factor(*in.schedule, *in.position);
    if (!decision.found_inf && !in.keep_position) ++*in.position;
  }
  *in.decision = decision;
}

AMPENGINE_INLINE void update_scale(LossScaleState& state, const LossScaleOptions& options) {
  const auto scale = static_cast<double>(state.scale);
  if (state.found_inf) {
    const bool can_fall = options.dynamic && state.scale > static_cast<float>(options.min_scale);
    state.stuck_steps = can_fall ? 0 : state.stuck_steps + 1;
    state.found_inf = false;
    state.clean_steps = 0;
    ++state.skipped_steps;
    if (options.dynamic && ++state.overflows_since_growth >= options.hysteresis) {
      state.scale = static_cast<float>(fmax(scale * options.backoff_factor, options.min_scale));
    }
    return;
  }
  state.stuck_steps = 0;
  if (options.dynamic && ++state.clean_steps >= options.growth_interval) {
    state.clean_steps = 0;
    state.overflows_since_growth = 0;
    state.scale = static_cast<float>(fmin(scale * options.growth_factor, options.max_scale));
  }
}

}  // namespace ampengine::kernels
