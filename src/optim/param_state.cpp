#include "optim/param_state.h"

#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

using kernels::RuleId;
using Dimensions = std::vector<std::int64_t>;

/// Whether one rule's state can serve the other, as Adam's does LAMB.
bool same_state(RuleId a, RuleId b) {
  const auto names = [](RuleId id) {
    return rule_info(id == kCompactAdam ? kAdam : id).state.data();
  };
  return a == b || names(a) == names(b);
}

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

FusedParamState::FusedParamState(RuleId its_rule, std::int64_t steps, c10::Device device)
    : rule(its_rule), step(at::full({}, steps, at::TensorOptions(at::kLong).device(device))) {}

void FusedParamState::set(const CompactMoments& moments) {
  rule = kCompactAdam;
  arrays = {moments.first_codes, moments.root_codes, moments.scales};
}

bool FusedParamState::fits(const at::Tensor& weight, RuleId wanted) const {
  return same_state(rule, wanted) && (!arrays[0].defined() || arrays[0].sizes() == weight.sizes());
}

void FusedParamState::follow(const at::Tensor& weight, RuleId wanted, bool needs_state) {
  if (step.device() != weight.device()) step = step.to(weight.device());
  if (!arrays[0].defined()) {
    if (wanted == kCompactAdam) return set(CompactMoments::zeros_for(weight));
    if (!needs_state) return;
  }
  if (rule == kCompactAdam) {
    if (wanted == rule && same_order(weight, arrays[0])) {
      if (arrays[2].device() == weight.device()) return;
      return set({.first_codes = laid_out_like(weight, arrays[0], at::kChar),
                  .root_codes = laid_out_like(weight, arrays[1], at::kByte),
                  .scales = arrays[2].to(weight.device())});
    }
    // Elements that share a scale are neighbours in memory, so another order needs new codes.
    const auto [exp_avg, exp_avg_sq] = compact().expanded();
    arrays = {exp_avg, exp_avg_sq};
  }
  rule = wanted == kCompactAdam ? kAdam : wanted;
  const auto fit = [&](at::Tensor& array, c10::ScalarType type) {
    array = array.defined() ? laid_out_like(weight, array, type) : at::zeros_like(weight, type);
  };
  const RuleInfo& info = rule_info(rule);
  for (std::size_t n = 0; n < info.state.size(); ++n)
    fit(arrays[n], moment_type(weight.scalar_type()));
  if (info.has_scratch) fit(scratch, at::kBFloat16);
  if (wanted == kCompactAdam) set(CompactMoments::nearest(arrays[0], arrays[1]));
}

void FusedParamState::write(const std::string& prefix, Copy copy, StateDict& to) const {
  to.scalars[prefix + "step"] = step.item<double>();
  for (std::size_t n = 0; n < arrays.size() && arrays[n].defined(); ++n)
    to.tensors[prefix + rule_info(rule).state[n]] = saved_form(arrays[n], copy);
  // A file keeps no strides, and they say which elements share a scale.
  if (rule == kCompactAdam && arrays[0].defined() && !arrays[0].is_contiguous())
    to.tensors[prefix + "order"] = at::tensor(memory_order(arrays[0]));
}

std::unique_ptr<FusedParamState> FusedParamState::read(StateReader& from, const std::string& prefix,
                                                       const at::Tensor& parameter,
                                                       const FusedOptions& options) {
  const RuleId wanted = options.rule_for(parameter, from.call());
  std::int64_t steps = 0;
  from.read(prefix + "step", steps);
  auto state = std::make_unique<FusedParamState>(wanted == kCompactAdam ? kAdam : wanted, steps,
                                                 parameter.device());
  const RuleInfo& info = rule_info(state->rule);
  if (same_state(wanted, kAdam) && from.has_tensor(prefix + "scales")) {
    state->set(read_compact(from, prefix, parameter));
  } else if (!info.state_is_optional || from.has_tensor(prefix + info.state[0])) {
    for (std::size_t n = 0; n < info.state.size(); ++n) {
      state->arrays[n] =
          from.copy_for(prefix + info.state[n], parameter, moment_type(parameter.scalar_type()));
    }
  }
  if (state->rule != wanted) state->follow(as_plain(parameter.tensor_data()), wanted, true);
  return state;
}

void FusedParamState::take_memory_of(const FusedParamState& old) {
  const at::Tensor& first = arrays[0].defined() ? arrays[0] : old.arrays[0];
  if (rule != old.rule || !old.fits(first, rule)) return;
  if (rule == kCompactAdam && old.arrays[0].defined() && !same_order(first, old.arrays[0])) return;
  scratch = old.scratch;
  const auto take = [](at::Tensor& own, const at::Tensor& memory) {
    if (!memory.defined() || !memory.is_cuda()) return;
    if (!own.defined()) own = memory.zero_();
    if (own.options().type_equal(memory.options())) own = memory.copy_(own);
  };
  take(step, old.step);
  for (std::size_t n = 0; n < arrays.size(); ++n) take(arrays[n], old.arrays[n]);
}

void FusedParamState::clear() const {
  step.zero_();
  for (const at::Tensor& array : arrays) {
    if (array.defined()) array.zero_();
  }
}

}  // namespace ampengine::detail
