#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace ampengine {

enum class Decay : std::uint8_t { kLinear, kCosine, kCustom };

/// A factor on every group's learning rate: a linear warm-up, then a decay that reaches `floor` at
/// `total_steps`. With `total_steps <= warmup_steps` it only warms up.
struct Schedule {
  Decay decay = Decay::kLinear;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  double floor = 0;
  /// With `kCustom`: the factor of each step, which takes the place of the fields above.
  std::shared_ptr<const std::vector<double>> factors = nullptr;

  /// The factor for the update that follows `steps_taken` updates.
  [[nodiscard]] double factor(std::int64_t steps_taken) const;
};

Schedule linear_schedule(std::int64_t warmup_steps, std::int64_t total_steps);
Schedule cosine_schedule(std::int64_t warmup_steps, std::int64_t total_steps, double floor = 0);
/// The factors `factor(0)` to `factor(total_steps - 1)`, of which the last holds from then on. They
/// are worked out now.
Schedule custom_schedule(std::int64_t total_steps,
                         const std::function<double(std::int64_t)>& factor);

}  // namespace ampengine
