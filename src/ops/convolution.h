// Convolutions of one to three dimensions under 16-bit autocast on the CPU, transposed ones too.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace ampengine::detail {

/// The arguments of `at::convolution`. Each list has one number for each dimension of the image.
struct ConvolutionOptions {
  at::DimVector stride;
  at::DimVector padding;
  at::DimVector dilation;
  bool transposed = false;
  at::DimVector output_padding;
  std::int64_t groups = 1;
};

/// The result's sizes for an input with a batch, or nothing if the arguments do not fit together.
std::optional<at::DimVector> convolution_sizes(at::IntArrayRef input, at::IntArrayRef weight,
                                               const ConvolutionOptions& options);

/// For ordinary CPU tensors that are not empty, and have such sizes. `bias` may be undefined.
/// Operands and result have `dtype`, the result has LibTorch's memory format, and it records
/// history.
at::Tensor own_convolution(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias, const ConvolutionOptions& options,
                           c10::ScalarType dtype);

}  // namespace ampengine::detail
