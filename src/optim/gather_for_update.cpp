#include "optim/gather_for_update.h"

#include <ATen/MemoryOverlap.h>

#include "optim/gather_ready.h"
#include "optim/group_options.h"
#include "optim/joined.h"
#include "optim/param_state.h"
#include "optim/sparse_rows.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

void require_updatable(const at::Tensor& weight, const at::Tensor& grad, std::size_t index,
                       const char* call) {
  require(weight.layout() == at::kStrided && (grad.layout() == at::kStrided || grad.is_sparse()),
          call, ": parameter ", index,
          " is sparse, or its gradient is sparse in another layout than COO; "
          "make it dense with to_dense()");
  require_supported(weight, index, call);
  require_supported(grad, index, call);
  require(weight.sizes() == grad.sizes() && weight.device() == grad.device(), call, ": parameter ",
          index, " is ", weight.sizes(), " on ", weight.device(), ", but its gradient is ",
          grad.sizes(), " on ", grad.device(), "; they must match");
}

/// The parameter's state, which follows it to another device, type or memory format.
const FusedParamState& state_for(torch::optim::Optimizer& optimizer, const Param& record,
                                 const ParamTensors& param, const char* call) {
  const at::Tensor& parameter = record.weight;
  const at::Tensor& weight = param.weight;
  const kernels::RuleId rule = param.options->rule_for(parameter, call);
  const std::size_t state_in_use = param.options->state_in_use();
  const auto require_no_capture = [&] {
    require<std::logic_error>(!is_capturing(weight.device()), call, ": parameter ", param.parameter,
                              " has had no step yet; run one before capturing a CUDA graph");
  };
  auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) {
    require_no_capture();
    auto fresh = std::make_unique<FusedParamState>(rule, 0, weight.device());
    fresh->sharding = record.sharding;
    found = optimizer.state().emplace(parameter.unsafeGetTensorImpl(), std::move(fresh)).first;
  }
  auto* state = dynamic_cast<FusedParamState*>(found->second.get());
  require<std::logic_error>(state == nullptr || !state->sharding || record.sharding, call,
                            ": this rank has only a shard of the optimizer's state; call step() on "
                            "the AMPOptimizer that has shard_state");
  if (state == nullptr || !state->fits(weight, rule)) {
    throw std::logic_error(c10::str(call, ": the optimizer's state does not fit parameter ",
                                    param.parameter, " of shape ", parameter.sizes(),
                                    "; after resizing a parameter, erase its entry in state()"));
  }
  if (!state->has_arrays(state_in_use)) require_no_capture();
  state->follow(weight, rule, state_in_use);
  return *state;
}

/// Whether the update takes only the rows that this gradient has. Throws if it cannot take it at
/// all.
bool goes_by_rows(const at::Tensor& grad, const ParamTensors& param, const char* call) {
  if (!grad.is_sparse()) return false;
  const kernels::SparseStep step = param.options->sparse_step();
  require(step != kernels::SparseStep::kRefused, call, ": parameter ", param.parameter,
          "'s gradient is sparse; ",
          param.options->is_sparse_adam()
              ? "put it in a group with a weight_decay of 0, as a decay would move every row"
              : R"(use the optimizer "sparse_adam", "adagrad", "rmsprop" or "sgd")");
  require<std::logic_error>(!is_capturing(grad.device()), call, ": parameter ", param.parameter,
                            "'s gradient is sparse, and a CUDA graph cannot follow the number of "
                            "its rows; make it dense");
  return step == kernels::SparseStep::kRows && grad.sparse_dim() > 0;
}

/// Fills in `to`, which has its index and options. A copy that it has to make goes into `all`.
void gather_slowly(Param& param, const FusedGroup& group, ParamTensors& to, StepTensors& all,
                   const char* call) {
  const at::Tensor& held = param.held();
  const at::Tensor& grad = held.grad();
  require_updatable(held, grad, to.parameter, call);
  to.weight = held;
  if (!is_plain(held)) {
    require(at::has_internal_overlap(held) != at::MemOverlap::Yes, call, ": parameter ",
            to.parameter, " is an expanded view, whose elements share memory; clone it");
    to.weight = all.dense_copies.emplace_back(held, as_plain(held)).second;
  }
  const bool by_rows = goes_by_rows(grad, to, call);
  // A gradient of another type than its weight must not be rounded to 16 bits on the way, and nor
  // must the sums of a sparse one's repeated rows.
  const c10::ScalarType type =
      grad.dtype() == held.dtype() && !grad.is_sparse() ? held.scalar_type() : wide_type(held);
  if (!by_rows)
    to.grad = laid_out_like(to.weight, grad.is_sparse() ? grad.to(type).to_dense() : grad, type);
  to.state = &state_for(*group.optimizer, param, to, call);
  if (param.sharding) to.first_element = param.sharding->own_span().offset;

  Master& master = param.master();
  if (to.state->rule == kCompactAdam && held.scalar_type() == at::kBFloat16) {
    to.remainder = master.as_remainder(to.weight);
  } else if (is_narrow(held)) {
    to.master = master.as_fp32(to.weight);
  } else if (!master.values.defined() || !master.values.is_alias_of(held)) {
    master = {.sharding = master.sharding};  // of a weight that was once in 16 bits
  }
  if (param.average.defined())
    to.average = param.average = laid_out_like(to.weight, param.average, wide_type(held));
  to.overflows = param.overflow_count();
  param.record.has_trained = true;
  if (!by_rows) return cache_row(param, to);
  param.cached.reset();
  all.sparse_rows.push_back(std::make_shared<SparseRows>(grad.to(type), to));
}

void require_separate(const std::vector<ParamTensors>& params, const char* call) {
  for (const std::size_t place : overlapping(params, &ParamTensors::weight)) {
    require(
        false, call, ": parameter ", params[place].parameter,
        " shares memory with another parameter; tie weights by using one tensor in both places");
  }
}

}  // namespace

std::vector<FusedGroup> fused_groups(const torch::optim::Optimizer& optimizer, const char* call,
                                     bool checked) {
  std::vector<FusedGroup> groups;
  for (torch::optim::Optimizer* member : members_of(optimizer)) {
    for (const auto& group : member->param_groups()) {
      const std::size_t begin = groups.empty() ? 0 : groups.back().end;
      groups.push_back({member, &fused_options(group, call), begin, begin + group.params().size()});
      if (checked) groups.back().options->check(call);
    }
  }
  return groups;
}

StepTensors gather_for_update(ParamStore& store, std::span<const FusedGroup> groups,
                              const char* call) {
  StepTensors all{.max_grad_norm = groups.empty() ? HUGE_VAL : groups[0].options->max_grad_norm(),
                  .average_share = 1 - store.average_decay().value_or(1)};
  if (!groups.empty()) all.params.resize(groups.back().end - groups.front().begin);
  for (const FusedGroup& group : groups) {
    const auto own =
        std::span(all.params).subspan(group.begin - groups.front().begin, group.end - group.begin);
    gather_ready(store, group, own);
    for (std::size_t i = group.begin; i < group.end; ++i) {
      ParamTensors& to = own[i - group.begin];
      if (to.ready == nullptr && !store.params()[i]->held().grad().defined()) continue;
      to.parameter = i;
      to.group = static_cast<std::int32_t>(all.groups.size());
      to.options = group.options;
      if (to.ready == nullptr) gather_slowly(*store.params()[i], group, to, all, call);
    }
    all.groups.push_back(group.options->values());
  }
  std::erase_if(all.params, [](const ParamTensors& param) { return param.options == nullptr; });
  require_separate(all.params, call);
  for (const auto& rows : all.sparse_rows)
    rows->stand_in_for(*std::ranges::find(all.params, rows->parameter(), &ParamTensors::parameter));
  return all;
}

void require_separate(const std::vector<at::Tensor>& parameters, const char* call) {
  std::vector<ParamTensors> params;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i];
    if (parameter.requires_grad() && parameter.layout() == at::kStrided && is_plain(parameter))
      params.push_back({.parameter = i, .weight = parameter});
  }
  require_separate(params, call);
}

}  // namespace ampengine::detail
