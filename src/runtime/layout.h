// Types and orders in memory, as kernels need them.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/number_formats.h"

namespace ampengine::detail {

std::optional<kernels::Dtype> kernel_dtype(c10::ScalarType type);
/// Throws if the kernels lack the tensor's type.
kernels::Dtype dtype_of(const at::Tensor& tensor);

/// The type of the arithmetic, and of an optimizer's moments, for values of this type.
inline c10::ScalarType moment_type(c10::ScalarType values) {
  return values == at::kDouble ? at::kDouble : at::kFloat;
}

inline bool is_narrow(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
}

/// The type in which sums and averages of the tensor's values are kept.
inline c10::ScalarType wide_type(const at::Tensor& tensor) {
  return is_narrow(tensor) ? at::kFloat : tensor.scalar_type();
}

/// A view of the elements that a sparse or nested tensor stores, and any other tensor itself.
inline at::Tensor stored_values(const at::Tensor& tensor) {
  if (tensor.is_sparse()) return tensor._values();
  return tensor.layout() == at::kStrided && !tensor.is_nested() ? tensor : tensor.values();
}

/// A sparse tensor's (dimensions, count) indices, as `index` and `index_put_` take them.
c10::List<std::optional<at::Tensor>> index_list(const at::Tensor& indices);

/// Whether the tensor's memory is exactly its values, in some order.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_neg() && !tensor._is_zerotensor();
}

/// A plain tensor's values as a vector that shares its memory.
inline at::Tensor in_memory_order(const at::Tensor& plain) {
  return plain.as_strided({plain.numel()}, {1});
}

inline constexpr std::int64_t kSliceElements = std::int64_t{1} << 18;

/// Gives the same stretch of memory of any plain tensor, as a vector.
struct Slice {
  std::int64_t first;

  at::Tensor operator()(const at::Tensor& plain) const {
    return in_memory_order(plain).slice(0, first, first + kSliceElements);
  }
};

/// Calls `use(slice)` until `size` elements are covered. It bounds the temporaries of ATen code.
void for_each_slice(std::int64_t size, const auto& use) {
  for (std::int64_t first = 0; first < size; first += kSliceElements) use(Slice{first});
}

/// For plain tensors of one shape.
bool same_order(const at::Tensor& a, const at::Tensor& b);

/// `tensor`, or a copy of it, with the device and order of the plain tensor `model`.
at::Tensor laid_out_like(const at::Tensor& model, const at::Tensor& tensor, c10::ScalarType type);

/// A contiguous copy.
at::Tensor plain_copy(const at::Tensor& tensor, c10::ScalarType type);

/// The tensor if it is plain, or else a contiguous copy.
inline at::Tensor as_plain(const at::Tensor& tensor) {
  return is_plain(tensor) ? tensor : plain_copy(tensor, tensor.scalar_type());
}

/// `tensor` with each dimension that is expanded in `model` taken once.
inline at::Tensor without_expansion(at::Tensor tensor, const at::Tensor& model) {
  for (std::int64_t dim = 0; dim < model.dim(); ++dim) {
    if (model.stride(dim) == 0 && model.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

/// Whether every finite value is still finite as `type`. Waits for the GPU.
inline bool stays_finite(const at::Tensor& values, c10::ScalarType type) {
  return !values.to(type).isinf().logical_and_(values.isfinite()).any().item<bool>();
}

}  // namespace ampengine::detail
