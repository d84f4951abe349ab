#include "distributed/sparse_mean.h"

#include <ATen/core/List.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "distributed/sharding.h"
#include "runtime/layout.h"

namespace ampengine::distributed {

using detail::index_list;

at::Tensor rows_with_gradient(const at::Tensor& parameter, const at::Tensor& grad,
                              std::int64_t dims) {
  at::Tensor mask = at::zeros(parameter.sizes().slice(0, static_cast<std::size_t>(dims)),
                              parameter.options().dtype(at::kByte));
  if (grad.defined()) mask.index_put_(index_list(grad._indices()), mask.new_ones({}));
  return mask;
}

at::Tensor as_sparse(const at::Tensor& dense, const at::Tensor& rows) {
  const at::Tensor has_values = dense.unsqueeze(-1).flatten(rows.dim()).any(-1);
  const at::Tensor indices = rows.logical_or(has_values).nonzero().t().contiguous();
  return at::_sparse_coo_tensor_unsafe(indices, dense.index(index_list(indices)), dense.sizes(),
                                       dense.options().layout(at::kSparse), /*is_coalesced=*/true);
}

void keep_only(const at::Tensor& rows, const at::Tensor& parameter, bool in_shard) {
  const c10::NoGradGuard no_grad;
  at::Tensor mask = rows;
  const Shard* shard = in_shard ? shard_of(parameter) : nullptr;
  if (shard != nullptr) {  // it may begin or end inside a row, so it is sparse by elements
    while (mask.dim() < parameter.dim()) mask = mask.unsqueeze(-1);
    mask = shard->sharding.own(mask.expand(parameter.sizes()));
  }
  at::Tensor& grad = (shard != nullptr ? shard->values : parameter).mutable_grad();
  grad = as_sparse(grad, mask);
}

}  // namespace ampengine::distributed
