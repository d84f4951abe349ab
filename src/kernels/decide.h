// The scalar part of a step: skip or not, the multiplier, the schedule and the next loss scale.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/tables.h"

namespace ampengine::kernels {

struct ScalerState {
  float scale = 1;           ///< First, so that the state can be viewed as a float tensor.
  bool overflowed = false;   ///< Whether any scan since the last update found an overflow.
  std::int64_t clean = 0;    ///< Steps since the last overflow or growth.
  std::int64_t strikes = 0;  ///< Overflows since the last growth.
  std::int64_t stuck = 0;    ///< Overflows in a row with a scale that could not fall.
  std::int64_t skipped = 0;  ///< Overflows in all.
};

struct ScalerRule {
  double growth_factor = 1;
  double backoff_factor = 1;
  double min_scale = 1;
  double max_scale = 1;
  std::int64_t growth_interval = 1;
  std::int64_t hysteresis = 1;
  bool dynamic = false;
};

struct ScheduleRule {
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  double floor = 0;
  bool cosine = false;
};

/// A CUDA graph keeps these fields as they were at its capture, but reads anew what they point to.
struct Decision {
  const Partial* totals = nullptr;  ///< One for each device.
  std::int64_t total_count = 0;
  Verdict* verdict = nullptr;
  ScalerState* scaler = nullptr;  ///< Null: nothing is unscaled and nothing is skipped.
  const ScheduleRule* schedule = nullptr;
  std::int64_t* position = nullptr;  ///< The schedule's. Null: no schedule.
  double max_norm = HUGE_VAL;
  double lamb_max_norm = HUGE_VAL;
  double divisor = 1;  ///< Turns a sum over batches into their mean. It is applied with the scale.
  bool already_unscaled = false;
  bool keep_skip = false;  ///< A skip that `verdict` holds from the unscaling pass stands.
};

AMPENGINE_INLINE double schedule_factor(const ScheduleRule& rule, std::int64_t step) {
  if (step < rule.warmup_steps) {
    return static_cast<double>(step + 1) / (static_cast<double>(rule.warmup_steps) + 1);
  }
  if (rule.total_steps <= rule.warmup_steps) return 1;
  if (step >= rule.total_steps) return rule.floor;
  const auto length = static_cast<double>(rule.total_steps - rule.warmup_steps);
  const double left = static_cast<double>(rule.total_steps - step) / length;
  if (!rule.cosine) return rule.floor + (1 - rule.floor) * left;
#ifdef __CUDA_ARCH__
  const double wave = cospi(left);  // cos() would need a stack frame for huge arguments
#else
  const double wave = cos(M_PI * left);
#endif
  return rule.floor + (1 - rule.floor) * (1 - wave) / 2;
}

/// Whether any element is NaN, infinite, or too large for its type once unscaled.
AMPENGINE_INLINE bool overflows(const Partial& partial, double inv_scale) {
  const bool fine = partial.squares >= 0 && partial.peak * inv_scale <= 1;  // NaN fails both
  return !fine;
}

AMPENGINE_INLINE double clip_factor(double norm, double max_norm) {
  const double factor = max_norm / (norm + 1e-6);
  return factor < 1 ? factor : 1;
}

AMPENGINE_INLINE void decide(const Decision& in) {
  Partial total;
  for (std::int64_t i = 0; i < in.total_count; ++i) total = merge(total, in.totals[i]);

  Verdict verdict;
  if (in.scaler != nullptr) {
    if (!in.already_unscaled)
      verdict.inv_scale = 1 / (static_cast<double>(in.scaler->scale) * in.divisor);
    const bool decided = in.keep_skip && in.verdict->skip;
    verdict.skip = decided || overflows(total, verdict.inv_scale);
    if (verdict.skip && !decided) verdict.skip_number = in.scaler->skipped + 1;
    if (verdict.skip) in.scaler->overflowed = true;
  }
  verdict.norm = sqrt(total.squares) * verdict.inv_scale;

  double clip = clip_factor(verdict.norm, in.max_norm);
  if (verdict.norm * clip > in.lamb_max_norm) clip = in.lamb_max_norm / verdict.norm;
  verdict.multiplier = verdict.inv_scale * clip;

  if (in.position != nullptr) {
    verdict.lr_factor = schedule_factor(*in.schedule, *in.position);
    if (!verdict.skip) ++*in.position;
  }
  *in.verdict = verdict;
}

/// Notes it if the slot is a cause of this skip. Call it before any pass overwrites the scan's
/// partials.
AMPENGINE_INLINE void blame_slot(const Batch& batch, const Verdict& verdict, std::int64_t index) {
  if (verdict.skip_number == 0) return;
  const Slot& slot = batch.slots[index];
  for (std::int64_t chunk = 0; chunk < chunks_in(slot.size); ++chunk) {
    if (!overflows(batch.partials[slot.first_chunk + chunk], verdict.inv_scale)) continue;
    Blame& blame = batch.blame[slot.parameter];
    blame = {.skips = blame.skips + 1, .last_skip = verdict.skip_number};
    return;
  }
}

AMPENGINE_INLINE void update_scale(ScalerState& state, const ScalerRule& rule) {
  const auto scale = static_cast<double>(state.scale);
  if (state.overflowed) {
    const bool can_fall = rule.dynamic && state.scale > static_cast<float>(rule.min_scale);
    state.stuck = can_fall ? 0 : state.stuck + 1;
    state.overflowed = false;
    state.clean = 0;
    ++state.skipped;
    if (rule.dynamic && ++state.strikes >= rule.hysteresis) {
      state.scale = static_cast<float>(fmax(scale * rule.backoff_factor, rule.min_scale));
    }
    return;
  }
  state.stuck = 0;
  if (rule.dynamic && ++state.clean >= rule.growth_interval) {
    state.clean = 0;
    state.strikes = 0;
    state.scale = static_cast<float>(fmin(scale * rule.growth_factor, rule.max_scale));
  }
}

}  // namespace ampengine::kernels
