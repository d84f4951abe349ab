#include "optim/fused_param_state.h"

#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

using kernels::Method;
using Dimensions = std::vector<std::int64_t>;

constexpr std::array kSavedMembers = {&FusedParamState::step, &FusedParamState::exp_avg,
                                      &FusedParamState::exp_avg_sq, &FusedParamState::scales};

Dimensions dimensions_of(const at::Tensor& tensor) {
  Dimensions dimensions(static_cast<std::size_t>(tensor.dim()));
  std::iota(dimensions.begin(), dimensions.end(), 0);
  return dimensions;
}

/// From the outermost in memory to the innermost.
Dimensions memory_order(const at::Tensor& tensor) {
  Dimensions order = dimensions_of(tensor);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::int64_t dim) { return tensor.stride(dim); });
  return order;
}

CompactMoments read_compact(StateReader& from, const std::string& prefix,
                            const at::Tensor& parameter) {
  Dimensions order = dimensions_of(parameter);
  if (from.has_tensor(prefix + "order")) {
    const at::Tensor saved =
        from.exactly(prefix + "order", at::kLong, {parameter.dim()}).cpu().contiguous();
    const auto* first = saved.const_data_ptr<std::int64_t>();
    require(std::is_permutation(order.begin(), order.end(), first), from.call(), ": \"", prefix,
            "order\" must list each dimension once");
    std::copy_n(first, order.size(), order.begin());
  }
  const auto codes = [&](const char* name, c10::ScalarType type) {
    return at::empty_permuted(parameter.sizes(), order, parameter.options().dtype(type))
        .copy_(from.exactly(prefix + name, type, parameter.sizes()));
  };
  const at::Tensor scales = from.exactly(prefix + "scales", at::kBFloat16,
                                         {CompactMoments::groups_in(parameter.numel()), 2})
                                .detach();
  return {.first_codes = codes("first_codes", at::kChar),
          .root_codes = codes("root_codes", at::kByte),
          .scales = plain_copy(scales, at::kBFloat16).to(parameter.device())};
}

}  // namespace

std::unique_ptr<FusedParamState> FusedParamState::zeros_for(const at::Tensor& weight,
                                                            Method method) {
  auto state = std::make_unique<FusedParamState>();
  state->method = method;
  state->step = at::zeros({}, weight.options().dtype(at::kLong));
  const c10::ScalarType type = moment_type(weight.scalar_type());
  if (method == Method::kCompactAdam) {
    state->set(CompactMoments::zeros_for(weight));
  } else {
    state->exp_avg = at::zeros_like(weight, type);
    if (method == Method::kAdam) state->exp_avg_sq = at::zeros_like(weight, type);
  }
  return state;
}

void FusedParamState::set(const CompactMoments& moments) {
  method = Method::kCompactAdam;
  exp_avg = moments.first_codes;
  exp_avg_sq = moments.root_codes;
  scales = moments.scales;
}

void FusedParamState::follow(const at::Tensor& weight, Method wanted) {
  const c10::ScalarType type = moment_type(weight.scalar_type());
  if (step.device() != weight.device()) step = step.to(weight.device());
  if (method == Method::kCompactAdam) {
    if (wanted == method && same_order(weight, exp_avg)) {
      if (scales.device() != weight.device()) {
        set({.first_codes = laid_out_like(weight, exp_avg, at::kChar),
             .root_codes = laid_out_like(weight, exp_avg_sq, at::kByte),
             .scales = scales.to(weight.device())});
      }
      return;
    }
    // In another order the groups are others too.
    std::tie(exp_avg, exp_avg_sq) =
        CompactMoments{.first_codes = exp_avg, .root_codes = exp_avg_sq, .scales = scales}
            .expanded();
    scales.reset();
    method = Method::kAdam;
  }
  exp_avg = laid_out_like(weight, exp_avg, type);
  if (method == Method::kMuon) {
    direction = direction.defined() ? laid_out_like(weight, direction, at::kBFloat16)
                                    : at::zeros_like(weight, at::kBFloat16);
    return;
  }
  exp_avg_sq = laid_out_like(weight, exp_avg_sq, type);
  if (wanted == Method::kCompactAdam) set(CompactMoments::nearest(exp_avg, exp_avg_sq));
}

void FusedParamState::write(const std::string& prefix, Copy copy, StateDict& to) const {
  const auto put = [&](const char* name, const at::Tensor& tensor) {
    to.tensors[prefix + name] = saved_form(tensor, copy);
  };
  to.scalars[prefix + "step"] = step.item<double>();
  if (method == Method::kMuon) {
    put("momentum_buffer", exp_avg);
  } else if (method == Method::kAdam) {
    put("exp_avg", exp_avg);
    put("exp_avg_sq", exp_avg_sq);
  } else {
    put("first_codes", exp_avg);
    put("root_codes", exp_avg_sq);
    put("scales", scales);
    // A file keeps no strides, and the groups depend on them.
    if (!exp_avg.is_contiguous()) put("order", at::tensor(memory_order(exp_avg)));
  }
}

std::unique_ptr<FusedParamState> FusedParamState::read(StateReader& from, const std::string& prefix,
                                                       const at::Tensor& parameter, Method method) {
  auto state = std::make_unique<FusedParamState>();
  std::int64_t steps = 0;
  from.read(prefix + "step", steps);
  state->step = at::full({}, steps, at::TensorOptions(at::kLong).device(parameter.device()));
  const auto full = [&](const char* name) {
    return from.copy_for(prefix + name, parameter, moment_type(parameter.scalar_type()));
  };
  if (method == Method::kMuon) {
    state->method = method;
    state->exp_avg = full("momentum_buffer");
    return state;
  }
  if (from.has_tensor(prefix + "scales")) {
    state->set(read_compact(from, prefix, parameter));
  } else {
    state->exp_avg = full("exp_avg");
    state->exp_avg_sq = full("exp_avg_sq");
  }
  if (state->method != method) state->follow(as_plain(parameter.tensor_data()), method);
  return state;
}

void FusedParamState::take_memory_of(const FusedParamState& old) {
  if (!old.fits(exp_avg, method) || method != old.method) return;
  if (method == Method::kCompactAdam && !same_order(exp_avg, old.exp_avg)) return;
  direction = old.direction;
  for (const auto member : kSavedMembers) {
    at::Tensor& own = this->*member;
    if (own.defined() && own.is_cuda() && own.options().type_equal((old.*member).options()))
      own = (old.*member).copy_(own);
  }
}

void FusedParamState::clear() const {
  for (const auto member : kSavedMembers) {
    if ((this->*member).defined()) (this->*member).zero_();
  }
}

}  // namespace ampengine::detail
