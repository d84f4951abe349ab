#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ampengine {

/// One parameter's gradient, unscaled, at the last sample. Shares are of all its elements.
struct GradientPrecision {
  std::string name = {};
  double norm = 0;
  /// For each e, how many elements have 2^e <= |g| < 2^(e + 1).
  std::map<int, std::int64_t> exponents = {};
  /// In an fp16 run, this includes what has already underflowed.
  double zero_share = 0;
  /// Shares of |g| x loss scale below 2^-24 (lost in fp16) and below 2^-14 (subnormal in fp16).
  double underflow_share = 0;
  double subnormal_share = 0;
  /// The share that is not finite, or for which |g| x loss scale is 2^16 or more.
  double overflow_share = 0;
  /// Skipped steps, sampled or not, in which this gradient overflowed.
  std::int64_t skips = 0;
};

struct PrecisionReport {
  double scale = 1;
  std::int64_t skipped_steps = 0;
  /// In the model's order, without those that had no gradient and no skip.
  std::vector<GradientPrecision> parameters = {};
  /// Whole sentences; there is at least one.
  std::vector<std::string> advice = {};

  [[nodiscard]] std::string text() const;
};

}  // namespace ampengine
