// Batch norm and group norm, for 16-bit CPU tensors that are (batch, channels, ...) and not empty.
// The other tensors are fp32, have one value for each channel, and may be undefined.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampengine::detail {

struct RunningStatistics {
  at::Tensor mean;  ///< Contiguous, as is the variance. In training both may be undefined.
  at::Tensor variance;
  double momentum;
};

at::Tensor own_batch_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          const RunningStatistics& running, bool training, double eps);
at::Tensor own_group_norm(const at::Tensor& input, std::int64_t groups, const at::Tensor& weight,
                          const at::Tensor& bias, double eps);

/// Over all other dimensions, in fp32 and without history.
at::Tensor sum_of_each_channel(const at::Tensor& input);

}  // namespace ampengine::detail
