#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/gemm/matrix.h"

namespace ampengine::detail {

/// A tensor seen as a matrix, or as a batch of them if it has three dimensions. Unlike `t()` and
/// `view`, its views make no tensors, each of which would take as long as a small product.
class MatrixRef {
 public:
  MatrixRef() = default;
  /// A vector is one row. An undefined tensor stands for an optional matrix that is absent.
  MatrixRef(const at::Tensor& tensor);  // NOLINT(google-explicit-constructor)
  /// (..., width) as (rows, width).
  static MatrixRef rows_of(const at::Tensor& tensor);
  /// A layer's weight. If it is quantized, it has this many columns, and can only be `Gemm::b`.
  static MatrixRef of_weight(const at::Tensor& weight, std::int64_t columns);

  [[nodiscard]] MatrixRef t() const;
  /// For an operand of `gemm`, which then also writes its rounded values to `cast`. That has the
  /// tensor's sizes and strides, and the product's type. It may be undefined.
  [[nodiscard]] MatrixRef keeping_cast_in(const at::Tensor& cast) const;

  [[nodiscard]] bool defined() const { return base_.defined(); }
  [[nodiscard]] const at::Tensor& base() const { return base_; }
  [[nodiscard]] c10::ScalarType dtype() const { return base_.scalar_type(); }
  [[nodiscard]] bool is_transposed() const { return is_transposed_; }
  [[nodiscard]] std::int64_t batches() const { return sizes_[0]; }
  [[nodiscard]] std::int64_t rows() const { return sizes_[1]; }
  [[nodiscard]] std::int64_t columns() const { return sizes_[2]; }

  /// For the CPU's kernels. A dimension of size 1 is broadcast.
  [[nodiscard]] kernels::cpu::Matrix for_kernel() const { return in_memory_of(base_); }
  [[nodiscard]] kernels::cpu::Matrix cast_for_kernel() const { return in_memory_of(cast_); }
  /// For LibTorch's operators.
  [[nodiscard]] at::Tensor tensor() const { return view_of(base_); }
  /// The tensor in `dtype`. It fills the cast, if one is to be kept.
  [[nodiscard]] at::Tensor rounded_to(c10::ScalarType dtype) const;

 private:
  [[nodiscard]] kernels::cpu::Matrix in_memory_of(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor view_of(const at::Tensor& tensor) const;

  at::Tensor base_;
  at::Tensor cast_;
  std::array<std::int64_t, 3> sizes_ = {1, 1, 1};
  std::array<std::int64_t, 3> strides_ = {};
  bool is_flattened_ = false;
  bool is_transposed_ = false;
};

}  // namespace ampengine::detail
