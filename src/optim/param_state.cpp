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

Dimensions first_dimensions(std::size_t count) {
  Dimensions dimensions(count);
  std::iota(dimensions.begin(), dimensions.end(), 0);
  return dimensions;
}

/// From the outermost in memory to the innermost. Those of size 1 keep their places.
Dimensions memory_order(at::IntArrayRef sizes, at::IntArrayRef strides) {
  Dimensions order = first_dimensions(sizes.size());
  Dimensions longer = order;
  std::erase_if(longer, [&](std::int64_t dim) { return sizes[dim] <= 1; });
  std::ranges::stable_sort(longer, std::greater(), [&](std::int64_t dim) { return strides[dim]; });
  auto next = longer.begin();
  for (std::int64_t& dim : order) dim = sizes[dim] > 1 ? *next++ : dim;
  return order;
}

CompactMoments read_compact(StateReader& from, const std::string& prefix,
                            const at::Tensor& parameter) {
  Dimensions order = first_dimensions(parameter.sizes().size());
  if (from.has_tensor(prefix + "order")) {
    const at::Tensor saved =
        from.exactly(prefix + "order", at::kLong, {parameter.dim()}).cpu().contiguous();
    const auto* first = saved.const_data_ptr<std::int64_t>();
    require(std::is_permutation(order.begin(), order.end(), first), from.call(), ": \"", prefix,
            "order\" must list each dimension once");
    std::copy_n(first, order.size(), order.begin());
  }
  const auto codes = [&](const char* name, c10::ScalarType type) {
    const at::Tensor& saved = from.exactly(prefix + name, type, parameter.sizes());
    if (distributed::is_stub(saved)) return from.copy_for(prefix + name, parameter, type);
    return at::empty_permuted(parameter.sizes(), order, parameter.options().dtype(type))
        .copy_(saved);
  };
  const at::Tensor scales =
      distributed::held_values(from.exactly(prefix + "scales", at::kBFloat16,
                                            {CompactMoments::groups_in(parameter.numel()), 2}))
          .detach()
          .reshape({-1, 2});
  return {.first_codes = codes("first_codes", at::kChar),
          .root_codes = codes("root_codes", at::kByte),
          .scales = plain_copy(scales, at::kBFloat16).to(parameter.device())};
}

}  // namespace

distributed::Sharding sharding_of_scales(distributed::Sharding of_codes) {
  of_codes.sizes = {CompactMoments::groups_in(of_codes.elements), 2};
  of_codes.strides = {2, 1};
  of_codes.elements = 2 * of_codes.sizes[0];
  of_codes.longest = 2 * CompactMoments::groups_in(of_codes.longest);
  return of_codes;
}

bool is_order_of(const at::Tensor& saved_order, const distributed::Sharding& sharding) {
  Dimensions order = first_dimensions(sharding.sizes.size());
  if (saved_order.defined()) {
    if (saved_order.scalar_type() != at::kLong || saved_order.numel() != std::ssize(order))
      return false;
    const auto* first = saved_order.const_data_ptr<std::int64_t>();
    if (!std::is_permutation(order.begin(), order.end(), first)) return false;
    std::copy_n(first, order.size(), order.begin());
  }
  return sharding.fits(at::empty_permuted(sharding.sizes, order, at::TensorOptions(c10::kMeta)));
}

FusedParamState::FusedParamState(RuleId its_rule, std::int64_t steps, c10::Device device)
    : rule(its_rule), step(at::full({}, steps, at::TensorOptions(at::kLong).device(device))) {}

void FusedParamState::set(const CompactMoments& moments) {
  rule = kCompactAdam;
  arrays = {moments.first_codes, moments.root_codes, moments.scales};
}

bool FusedParamState::fits(const at::Tensor& weight, RuleId wanted) const {
  return same_state(rule, wanted) && (!arrays[0].defined() || arrays[0].sizes() == weight.sizes());
}

void FusedParamState::follow(const at::Tensor& weight, RuleId wanted, std::size_t arrays_in_use) {
  if (step.device() != weight.device()) step = step.to(weight.device());
  if (!arrays[0].defined()) {
    if (wanted == kCompactAdam) return set(CompactMoments::zeros_for(weight));
    if (arrays_in_use == 0) return;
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
  for (std::size_t n = 0; n < info.state.size() && (n < arrays_in_use || arrays[n].defined()); ++n)
    fit(arrays[n], moment_type(weight.scalar_type()));
  if (info.has_scratch) fit(scratch, at::kBFloat16);
  if (wanted == kCompactAdam) set(CompactMoments::nearest(arrays[0], arrays[1]));
}

void FusedParamState::write(const std::string& prefix, Copy copy, StateDict& to) const {
  to.scalars[prefix + "step"] = step.item<double>();
  for (std::size_t n = 0; n < arrays.size() && arrays[n].defined(); ++n) {
    to.tensors[prefix + rule_info(rule).state[n]] =
        sharding ? make_stub(shard_of_array(n)) : saved_form(arrays[n], copy);
  }
  if (rule != kCompactAdam || !arrays[0].defined()) return;
  // A file keeps no strides, and they say which elements share a scale.
  if (const at::Tensor& codes = to.tensors[prefix + rule_info(rule).state[0]];
      !codes.is_contiguous())
    to.tensors[prefix + "order"] = at::tensor(memory_order(codes.sizes(), codes.strides()));
}

distributed::Shard FusedParamState::shard_of_array(std::size_t n) const {
  const distributed::Sharding& how =
      sharding.value();  // NOLINT(bugprone-unchecked-optional-access)
  if (is_scales(n)) return {.sharding = sharding_of_scales(how), .values = arrays[n].flatten()};
  return {.sharding = how, .values = arrays[n]};
}

void FusedParamState::shard(const distributed::Sharding& how, const at::Tensor& weight) {
  // Compact state first gets the groups of this layout.
  if (rule == kCompactAdam && arrays[0].defined()) follow(weight, rule);
  sharding = how;
  scratch.reset();
  for (std::size_t n = 0; n < arrays.size() && arrays[n].defined(); ++n) {
    arrays[n] = is_scales(n) ? sharding_of_scales(how).own(arrays[n]).view({-1, 2}).clone()
                             : how.own(arrays[n]).clone();
  }
}

void FusedParamState::unshard(distributed::Group& group, const char* call) {
  if (!sharding) return;
  auto whole = arrays;
  for (std::size_t n = 0; n < arrays.size() && arrays[n].defined(); ++n) {
    whole[n] = gathered(shard_of_array(n), group, call).to(arrays[n].device());
  }
  arrays = whole;
  scratch.reset();
  sharding.reset();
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
    state->sharding = from.sharding(prefix + "first_codes");
  } else {
    for (std::size_t n = 0; n < info.state.size(); ++n) {
      if (n >= info.least_state && !from.has_tensor(prefix + info.state[n])) break;
      state->arrays[n] =
          from.copy_for(prefix + info.state[n], parameter, moment_type(parameter.scalar_type()));
    }
    if (state->has_arrays(1)) state->sharding = from.sharding(prefix + info.state[0]);
  }
  if (state->rule == wanted) return state;
  const at::Tensor weight = parameter.tensor_data();
  state->follow(state->sharding ? state->sharding->own(weight) : as_plain(weight), wanted);
  return state;
}

void FusedParamState::take_memory_of(const FusedParamState& old) {
  const at::Tensor& first = arrays[0].defined() ? arrays[0] : old.arrays[0];
  if (rule != old.rule || sharding != old.sharding || !old.fits(first, rule)) return;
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
