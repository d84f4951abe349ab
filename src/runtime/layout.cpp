#include "runtime/layout.h"

#include <ATen/core/List.h>
#include <ATen/ops/empty_like.h>

namespace ampengine::detail {

std::optional<kernels::Dtype> kernel_dtype(c10::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return kernels::Dtype::kF32;
    case at::kHalf:
      return kernels::Dtype::kF16;
    case at::kBFloat16:
      return kernels::Dtype::kBF16;
    case at::kDouble:
      return kernels::Dtype::kF64;
    default:
      return std::nullopt;
  }
}

kernels::Dtype dtype_of(const at::Tensor& tensor) {
  if (const auto dtype = kernel_dtype(tensor.scalar_type())) return *dtype;
  throw std::invalid_argument(
      c10::str("ampengine: there are no kernels for ", tensor.scalar_type()));
}

c10::List<std::optional<at::Tensor>> index_list(const at::Tensor& indices) {
  c10::List<std::optional<at::Tensor>> list;
  for (const at::Tensor& each : indices.unbind()) list.push_back(each);
  return list;
}

bool same_order(const at::Tensor& a, const at::Tensor& b) {
  // The stride of a dimension of size 1 is never used, and may differ.
  if (a.is_contiguous() && b.is_contiguous()) return true;
  for (std::int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

at::Tensor laid_out_like(const at::Tensor& model, const at::Tensor& tensor, c10::ScalarType type) {
  if (tensor.scalar_type() == type && tensor.device() == model.device() && is_plain(tensor) &&
      same_order(model, tensor)) {
    return tensor;
  }
  return at::empty_like(model, type).copy_(tensor);
}

at::Tensor plain_copy(const at::Tensor& tensor, c10::ScalarType type) {
  return at::empty_like(tensor, type, at::MemoryFormat::Contiguous).copy_(tensor);
}

}  // namespace ampengine::detail
