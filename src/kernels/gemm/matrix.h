#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels::cpu {

/// A view of a batch of fp32, fp16 or bf16 matrices. Strides count elements, and may be 0.
struct Matrix {
  void* data = nullptr;  ///< Null stands for an optional matrix that is absent.
  Dtype dtype = Dtype::kF32;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::int64_t batch_stride = 0;

  /// The view that starts at this element.
  [[nodiscard]] AMPENGINE_INLINE Matrix from(std::int64_t row, std::int64_t column,
                                             std::int64_t batch = 0) const {
    if (data == nullptr) return {};
    const std::int64_t offset = batch * batch_stride + row * row_stride + column * column_stride;
    return {static_cast<std::byte*>(data) + offset * (dtype == Dtype::kF32 ? 4 : 2), dtype,
            row_stride, column_stride, batch_stride};
  }
  [[nodiscard]] AMPENGINE_INLINE Matrix t() const {
    return {data, dtype, column_stride, row_stride, batch_stride};
  }
};

}  // namespace ampengine::kernels::cpu
