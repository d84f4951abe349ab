// The tensor behind a `QuantizedWeight`: bytes, as (rows, groups, bytes in a group).
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/gemm/quantized.h"

namespace ampengine::detail {

/// For a layer's weight, which is that or floating-point.
inline bool is_quantized(const at::Tensor& weight) { return weight.scalar_type() == at::kByte; }

inline int bits_of(const at::Tensor& data) {
  return data.size(2) == kernels::cpu::bytes_in_group(8) ? 8 : 4;
}

inline kernels::cpu::QuantizedMatrix quantized_matrix(const at::Tensor& data) {
  return {const_cast<std::uint8_t*>(data.const_data_ptr<std::uint8_t>()), bits_of(data),
          data.size(1)};
}

/// The (rows, columns) matrix, on the same device.
at::Tensor dequantized(const at::Tensor& data, std::int64_t columns, c10::ScalarType type);
/// Decodes with ATen operators, as `dequantized` does on devices other than the CPU.
at::Tensor dequantized_by_aten(const at::Tensor& data, std::int64_t columns, c10::ScalarType type);

}  // namespace ampengine::detail
