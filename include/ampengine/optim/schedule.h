#pragma once

#include <cstdint>

namespace ampengine {

enum class Decay : std::uint8_t { kLinear, kCosine };

/// A factor on every group's learning rate: a linear warm-up, then a decay that reaches `floor` at
/// `total_steps`. With `total_steps <= warmup_steps` it only warms up.
struct Schedule {
  Decay decay = Decay::kLinear;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  double floor = 0;

  /// The factor for the update that follows `steps_taken` updates.
  [[nodiscard]] double factor(std::int64_t steps_taken) const;
};

Schedule linear_schedule(std::int64_t warmup_steps, std::int64_t total_steps);
Schedule cosine_schedule(std::int64_t warmup_steps, std::int64_t total_steps, double floor = 0);

}  // namespace ampengine
