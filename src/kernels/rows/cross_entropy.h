// Softmax, the loss and its gradient, in place over a chunk of logits.
#pragma once

#include <cmath>

#include "kernels/rows/rows.h"

namespace ampengine::kernels {

/// A row is one token, and `rows.width` the vocabulary size.
struct CrossEntropy {
  static constexpr bool kReduces = true;

  Rows rows;
  void* logits;
  std::int64_t stride;          ///< What lies between two rows is left alone.
  const std::int64_t* targets;  ///< One that is out of range gives NaN.
  std::int64_t ignore_index;
  float smoothing;
  float* losses;
  /// Unless it is 0, the logits are replaced by the loss's gradient times this.
  float scale;
  const float* row_scales = nullptr;  ///< If given, a further factor for each row.

  [[nodiscard]] AMPENGINE_INLINE bool aligned() const {
    return start_aligned(logits) && stay_aligned(stride);
  }

  template <class Stored, class Team>
  AMPENGINE_INLINE void run(const Team& team, std::int64_t row) const {
    Stored* x = static_cast<Stored*>(logits) + row * stride;
    const std::int64_t target = targets[row];
    if (target == ignore_index || target < 0 || target >= rows.width) {
      const float value = target == ignore_index ? 0 : NAN;
      if (team.is_first()) losses[row] = value;
      if (scale != 0)
        team.over(rows.width,
                  [&](const auto& at) { at.store(x, typename Team::Floats{} + value); });
      return;
    }
    const float target_logit = widen(x[target]);
    team.sync();  // before another thread writes over it

    // The peak passes over NaN, which the sum that follows does not.
    auto peaks = typename Team::Floats{} - INFINITY;
    team.over(rows.width,
              [&](const auto& at) { peaks = Team::larger(at.load(x, -INFINITY), peaks); });
    const float peak = team.max(peaks);
    typename Team::LongSum terms;
    team.over(rows.width, [&](const auto& at) {
      terms.add(Team::exp_of_negative(at.load(x, -INFINITY) - peak));
    });
    const double sum = team.sum(terms);
    const double mean_logit = smoothing != 0 ? mean_below(peak, team, x) : 0;

    const float row_scale = row_scales != nullptr ? scale * row_scales[row] : scale;
    const float even_share = smoothing / static_cast<float>(rows.width);
    if (scale != 0) {
      const float factor = row_scale / static_cast<float>(sum);
      team.over(rows.width, [&](const auto& at) {
        at.store(x, Team::exp_of_negative(at.load(x, -INFINITY) - peak) * factor -
                        even_share * row_scale);
      });
      team.sync();  // the target's own gradient comes last
    }
    if (!team.is_first()) return;
    const double log_sum = log(sum);
    const double log_chance = static_cast<double>(target_logit) - peak - log_sum;
    losses[row] = static_cast<float>(smoothing != 0 ? smoothing * (log_sum - mean_logit) -
                                                          (1.0 - smoothing) * log_chance
                                                    : -log_chance);
    if (scale != 0) {
      narrow(static_cast<float>((expm1(log_chance) + smoothing - even_share) * row_scale),
             x[target]);
    }
  }

  /// The mean of the logits minus `peak`.
  template <class Team, class Stored>
  AMPENGINE_INLINE double mean_below(float peak, const Team& team, const Stored* x) const {
    typename Team::LongSum terms;
    team.over(rows.width, [&](const auto& at) { terms.add(at.load(x, peak) - peak); });
    return team.sum(terms) / static_cast<double>(rows.width);
  }
};

}  // namespace ampengine::kernels
