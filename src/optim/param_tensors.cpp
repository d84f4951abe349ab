#include "optim/param_tensors.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>

#include "base/require.h"
#include "distributed/placement.h"
#include "optim/param.h"
#include "optim/sparse_rows.h"

namespace ampengine::detail {
namespace {

/// The stored values of a gradient, as a real, strided tensor.
at::Tensor gradient_values(const at::Tensor& parameter, Access access) {
  at::Tensor grad = parameter.grad();
  const auto replace = [&](at::Tensor equal) {
    grad = std::move(equal);
    if (access == Access::kWrite) parameter.mutable_grad() = grad;
  };
  if (grad.is_sparse()) {
    // Repeated indices add up, in fp32, and it is their sum that counts.
    if (!grad.is_coalesced())
      replace(is_narrow(grad) ? grad.to(at::kFloat).coalesce().to(grad.scalar_type())
                              : grad.coalesce());
    grad = grad._values();
  } else if (grad.layout() != at::kStrided) {
    grad = grad.values();
  } else if (grad.is_conj() || grad._is_zerotensor() ||
             at::has_internal_overlap(grad) == at::MemOverlap::Yes) {
    replace(plain_copy(grad, grad.scalar_type()));
  }
  return grad.is_complex() ? at::view_as_real(grad) : grad;
}

}  // namespace

kernels::ParamRow ParamTensors::row() const {
  kernels::ParamRow row = ready != nullptr ? ready->row : kernels::ParamRow();
  row.norm_share = norm_share;
  row.group = group;
  if (ready != nullptr) return row;
  // Asking for a mutable pointer would copy a lazy clone. Callers that multiply have called
  // `own_gradients`.
  row.grad = const_cast<void*>(grad.const_data_ptr());
  row.size = grad.numel();
  row.first_element = first_element;
  row.overflows = overflows;
  row.dtype = row.weight_dtype = dtype_of(grad);
  if (state == nullptr) return row;
  const auto point = []<class T>(T*& pointer, const at::Tensor& tensor) {
    if (tensor.defined()) pointer = static_cast<T*>(tensor.mutable_data_ptr());
  };
  point(row.weight, weight);
  point(row.master, master);
  point(row.remainder, remainder);
  point(row.average, average);
  for (int n = 0; n < kernels::kMaxState; ++n) point(row.state[n], state->arrays[n]);
  point(row.scratch, state->scratch);
  point(row.step, state->step);
  if (weight.dim() >= 2) {
    row.shape[0] = weight.size(0);
    row.shape[1] = c10::multiply_integers(weight.sizes().slice(1));
  }
  row.is_sparse = is_sparse;
  row.weight_dtype = dtype_of(weight);
  row.rule = state->rule;
  return row;
}

c10::Device ParamTensors::device() const {
  return ready != nullptr ? ready->device : grad.device();
}

void require_supported(const at::Tensor& tensor, std::size_t parameter, const char* call) {
  require(kernel_dtype(tensor.scalar_type()).has_value(), call, ": parameter ", parameter,
          " or its gradient has type ", tensor.scalar_type(),
          "; fp32, fp16, bf16 and fp64 are supported");
}

std::vector<std::size_t> overlapping(const std::vector<ParamTensors>& params,
                                     at::Tensor ParamTensors::* member) {
  struct Range {
    std::uintptr_t begin, end;
    std::size_t place;
  };
  std::vector<Range> ranges;
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (params[i].ready != nullptr) continue;
    const at::Tensor& tensor = params[i].*member;
    // A tensor that is the only user of its storage cannot overlap another, unless it is itself
    // listed twice. Weights never are. A gradient that is listed once has just two references: its
    // parameter's and this list's.
    const bool listed_once = member == &ParamTensors::weight || tensor.use_count() <= 2;
    if (tensor.numel() == 0 || (listed_once && tensor.storage().use_count() == 1)) continue;
    const auto begin = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
    ranges.push_back({.begin = begin, .end = begin + tensor.nbytes(), .place = i});
  }
  std::ranges::sort(ranges, {}, &Range::begin);
  std::vector<std::size_t> places;
  std::uintptr_t reached = 0;
  for (const Range& range : ranges) {
    if (range.begin < reached) places.push_back(range.place);
    reached = std::max(reached, range.end);
  }
  return places;
}

void StepTensors::share_among_ranks(const std::vector<at::Tensor>& parameters, int shards) {
  for (ParamTensors& param : params)
    param.norm_share = distributed::share_of(parameters[param.parameter]) * shards;
}

void StepTensors::own_gradients() const {
  for (const ParamTensors& param : params) static_cast<void>(param.grad.mutable_data_ptr());
}

void StepTensors::finish_writing() const {
  for (const ParamTensors& param : params) {
    const at::Tensor& written = param.weight.defined() ? param.weight : param.grad;
    if (param.ready == nullptr && !written.is_inference())
      written.unsafeGetTensorImpl()->bump_version();
  }
  for (const auto& rows : sparse_rows) rows->write_back();
  for (const auto& [original, copy] : dense_copies) original.copy_(copy);
}

StepTensors gather_gradients(const std::vector<at::Tensor>& parameters, Access access,
                             const char* call) {
  StepTensors result;
  result.params.reserve(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].grad().defined()) continue;
    at::Tensor values = gradient_values(parameters[i], access);
    require_supported(values, i, call);
    if (!is_plain(values)) {
      values =
          result.dense_copies.emplace_back(values, plain_copy(values, values.scalar_type())).second;
    }
    result.params.push_back({.parameter = i, .grad = std::move(values)});
  }
  if (access == Access::kWrite) {
    // Autograd can hand two parameters views of one gradient, as in a.view(n) + b.view(n).
    for (const std::size_t place : overlapping(result.params, &ParamTensors::grad)) {
      ParamTensors& param = result.params[place];
      const at::Tensor& parameter = parameters[param.parameter];
      parameter.mutable_grad() = parameter.grad().clone();
      param.grad = gradient_values(parameter, access);
    }
    result.own_gradients();
  }
  return result;
}

void widen_gradient(const at::Tensor& parameter) {
  const at::Tensor& grad = parameter.grad();
  if (grad.defined() && is_narrow(grad)) parameter.mutable_grad() = grad.detach().to(at::kFloat);
}

void multiply_gradients(const std::vector<at::Tensor>& parameters, const at::Tensor& factor) {
  const c10::NoGradGuard no_grad;
  const StepTensors tensors = gather_gradients(parameters, Access::kWrite, "backward");
  for (const ParamTensors& param : tensors.params)
    param.grad.mul_(factor.is_cpu() ? factor : factor.to(param.grad.device()));
  tensors.finish_writing();
}

}  // namespace ampengine::detail
