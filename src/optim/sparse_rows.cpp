#include "optim/sparse_rows.h"

#include <ATen/core/List.h>

#include <cstring>

#include "runtime/devices.h"

namespace ampengine::detail {

SparseRows::SparseRows(const at::Tensor& sparse_grad, const ParamTensors& whole)
    : whole_(whole), state_(*whole.state) {
  const at::Tensor summed = sparse_grad.detach().coalesce();
  indices_ = summed._indices().contiguous();
  grad_ = summed._values().contiguous();
  weight_ = rows_of(whole.weight);
  master_ = rows_of(whole.master);
  for (at::Tensor& array : state_.arrays) array = rows_of(array);
}

void SparseRows::stand_in_for(ParamTensors& param) const {
  param.is_sparse = true;
  param.grad = grad_;
  param.weight = weight_;
  param.master = master_;
  param.state = &state_;
  param.average.reset();
}

void SparseRows::write_back() const {
  write_rows(whole_.weight, weight_);
  write_rows(whole_.master, master_);
  for (std::size_t n = 0; n < state_.arrays.size(); ++n)
    write_rows(whole_.state->arrays[n], state_.arrays[n]);
}

at::Tensor SparseRows::rows_of(const at::Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  return (indices_.size(0) == 1 ? tensor.index_select(0, indices_[0])
                                : tensor.index(index_list(indices_)))
      .contiguous();
}

void SparseRows::write_rows(const at::Tensor& tensor, const at::Tensor& rows) const {
  if (!tensor.defined() || rows.numel() == 0) return;
  if (indices_.size(0) > 1 || !tensor.is_cpu() || !tensor.is_contiguous()) {
    tensor.index_put_(index_list(indices_), rows);
    return;
  }
  // LibTorch would copy an element at a time. `rows_of` has checked the indices.
  const std::int64_t bytes = rows.numel() / rows.size(0) * rows.element_size();
  const auto* const numbers = indices_.const_data_ptr<std::int64_t>();
  const auto* const from = static_cast<const std::byte*>(rows.const_data_ptr());
  auto* const to = static_cast<std::byte*>(tensor.mutable_data_ptr());
  kernels::cpu::share_out(libtorch_threads(), rows.size(0), 1 + kernels::kChunkSize * 4 / bytes,
                          [&](std::int64_t begin, std::int64_t end) {
                            for (std::int64_t i = begin; i < end; ++i) {
                              std::memcpy(to + numbers[i] * bytes, from + i * bytes,
                                          static_cast<std::size_t>(bytes));
                            }
                          });
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace ampengine::detail
