#include "runtime/matrix_ref.h"

#include <c10/util/accumulate.h>

#include "runtime/layout.h"
#include "runtime/quantized_data.h"

namespace ampengine::detail {

MatrixRef::MatrixRef(const at::Tensor& tensor) : base_(tensor) {
  if (!tensor.defined()) return;
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  for (std::size_t i = 1; i <= std::min(sizes.size(), sizes_.size()); ++i) {
    const std::int64_t size = sizes[sizes.size() - i];
    sizes_[3 - i] = size;
    strides_[3 - i] = size == 1 ? 0 : strides[sizes.size() - i];
  }
}

MatrixRef MatrixRef::rows_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.dim() == 2) return tensor;
  const std::int64_t width = tensor.size(-1);
  const std::int64_t count = c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
  if (!tensor.is_contiguous()) return tensor.reshape({count, width});
  MatrixRef rows(tensor);
  rows.sizes_ = {1, count, width};
  rows.strides_ = {0, width, 1};
  rows.is_flattened_ = true;
  return rows;
}

MatrixRef MatrixRef::of_weight(const at::Tensor& weight, std::int64_t columns) {
  MatrixRef matrix(weight);
  if (weight.defined() && is_quantized(weight)) matrix.sizes_ = {1, weight.size(0), columns};
  return matrix;
}

MatrixRef MatrixRef::t() const {
  MatrixRef other = *this;
  std::swap(other.sizes_[1], other.sizes_[2]);
  std::swap(other.strides_[1], other.strides_[2]);
  other.is_transposed_ = !is_transposed_;
  return other;
}

MatrixRef MatrixRef::keeping_cast_in(const at::Tensor& cast) const {
  MatrixRef other = *this;
  other.cast_ = cast;
  return other;
}

kernels::cpu::Matrix MatrixRef::in_memory_of(const at::Tensor& tensor) const {
  if (!tensor.defined()) return {};
  return {.data = const_cast<void*>(tensor.const_data_ptr()),  // kernels take outputs alike
          .dtype = dtype_of(tensor),
          .row_stride = strides_[1],
          .column_stride = strides_[2],
          .batch_stride = strides_[0]};
}

at::Tensor MatrixRef::view_of(const at::Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  at::Tensor upright =
      is_flattened_ ? tensor.view({sizes_[is_transposed_ ? 2 : 1], tensor.size(-1)}) : tensor;
  if (!is_transposed_) return upright;
  return upright.dim() < 2 ? upright.reshape({-1, 1}) : upright.transpose(-2, -1);
}

at::Tensor MatrixRef::rounded_to(c10::ScalarType dtype) const {
  if (is_quantized(base_))
    return view_of(dequantized(base_, is_transposed_ ? rows() : columns(), dtype));
  return cast_.defined() ? view_of(cast_.copy_(base_)) : tensor().to(dtype);
}

}  // namespace ampengine::detail
