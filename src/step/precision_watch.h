#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "ampengine/diagnostics/precision_report.h"

namespace ampengine::detail {

/// Samples gradients for the precision report.
class PrecisionWatch {
 public:
  explicit PrecisionWatch(std::int64_t interval) : interval_(interval) {}

  /// Call once an update.
  bool is_due() { return updates_to_wait_-- <= 0; }
  /// What the next `is_due` will say.
  [[nodiscard]] bool samples_next() const { return updates_to_wait_ <= 0; }
  /// Waits for the GPU.
  void sample(const std::vector<at::Tensor>& parameters);
  /// These two take a sample one gradient at a time.
  void begin_sample();
  void add(std::size_t index, const at::Tensor& parameter);

  /// Fills in what the last sample says at this scale. Returns false if it had no such gradient.
  bool describe(std::size_t parameter, double scale, GradientPrecision& to) const;

 private:
  struct Sample {
    double size = 0;
    double norm = 0;
    std::int64_t not_finite = 0;
    std::map<int, std::int64_t> exponents;
  };

  std::int64_t interval_;
  std::int64_t updates_to_wait_ = 0;
  std::unordered_map<std::size_t, Sample> samples_;
};

}  // namespace ampengine::detail
