#include "step/precision_watch.h"

#include <c10/core/GradMode.h>

#include <cmath>

#include "optim/param_tensors.h"

namespace ampengine::detail {

void PrecisionWatch::sample(const std::vector<at::Tensor>& parameters) {
  begin_sample();
  for (std::size_t i = 0; i < parameters.size(); ++i) add(i, parameters[i]);
}

void PrecisionWatch::begin_sample() {
  samples_.clear();
  updates_to_wait_ = interval_ - 1;
}

void PrecisionWatch::add(std::size_t index, const at::Tensor& parameter) {
  constexpr std::int64_t kSlice = std::int64_t{1} << 20U;  // bounds the temporaries
  // Of an fp64 number, whose exponent field is 0 for zero and all ones where it is not finite.
  constexpr int kFractionBits = 52;
  constexpr int kFields = 2048;
  constexpr int kBias = 1023;

  const c10::NoGradGuard no_grad;
  const StepTensors tensors = gather_gradients({parameter}, Access::kRead, "step");
  if (tensors.params.empty() || tensors.params[0].grad.numel() == 0) return;
  const at::Tensor values = in_memory_order(tensors.params[0].grad);
  at::Tensor counts = values.new_zeros({kFields}, at::kLong);
  at::Tensor squares = values.new_zeros({}, at::kDouble);
  for (const at::Tensor& slice : values.split(kSlice)) {
    const at::Tensor sizes = slice.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    squares += sizes.dot(sizes);
    counts += sizes.view(at::kLong)
                  .bitwise_right_shift_(kFractionBits)
                  .bitwise_and_(kFields - 1)
                  .bincount({}, kFields);
  }
  counts = counts.cpu();
  const auto* count = counts.const_data_ptr<std::int64_t>();
  Sample& sample = samples_[index];
  sample = {.size = static_cast<double>(values.numel()),
            .norm = std::sqrt(squares.item<double>()),
            .not_finite = count[kFields - 1],
            .exponents = {}};
  for (int field = 1; field < kFields - 1; ++field) {
    if (count[field] > 0) sample.exponents[field - kBias] = count[field];
  }
  if (sample.not_finite > 0) updates_to_wait_ = 0;  // the next step will say more
}

bool PrecisionWatch::describe(std::size_t parameter, double scale, GradientPrecision& to) const {
  const auto found = samples_.find(parameter);
  if (found == samples_.end()) return false;
  const Sample& sample = found->second;
  const auto shift = static_cast<int>(std::lround(std::log2(scale)));
  const auto count_below = [&](int limit) {
    std::int64_t sum = 0;
    for (const auto& [exponent, count] : sample.exponents)
      sum += exponent + shift < limit ? count : 0;
    return static_cast<double>(sum);
  };
  const double not_zero = count_below(INT32_MAX) + static_cast<double>(sample.not_finite);
  to.norm = sample.norm;
  to.exponents = sample.exponents;
  to.zero_share = (sample.size - not_zero) / sample.size;
  to.underflow_share = count_below(-24) / sample.size;
  to.subnormal_share = count_below(-14) / sample.size;
  to.overflow_share = (not_zero - count_below(16)) / sample.size;
  return true;
}

}  // namespace ampengine::detail
