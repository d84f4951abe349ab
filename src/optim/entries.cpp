#include "optim/entries.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>

#include "base/require.h"
#include "distributed/placement.h"
#include "optim/fused_param_state.h"
#include "optim/fused_state.h"
#include "optim/masters.h"
#include "runtime/devices.h"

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

void require_supported(const at::Tensor& tensor, std::size_t index, const char* call) {
  require(kernel_dtype(tensor.scalar_type()).has_value(), call, ": parameter ", index,
          " or its gradient has type ", tensor.scalar_type(),
          "; fp32, fp16, bf16 and fp64 are supported");
}

void require_updatable(const at::Tensor& weight, const at::Tensor& grad, std::size_t index,
                       const char* call) {
  require(weight.layout() == at::kStrided && grad.layout() == at::kStrided, call, ": parameter ",
          index, " or its gradient is sparse, and the fused optimizers need dense ones; use ",
          "torch::optim::SGD or Adagrad for it");
  require_supported(weight, index, call);
  require_supported(grad, index, call);
  require(weight.sizes() == grad.sizes() && weight.device() == grad.device(), call, ": parameter ",
          index, " is ", weight.sizes(), " on ", weight.device(), ", but its gradient is ",
          grad.sizes(), " on ", grad.device(), "; they must match");
}

/// The parameter's state, which follows it to another device, type or memory format.
const FusedParamState& state_for(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                                 const Entry& entry, const char* call) {
  const at::Tensor& weight = entry.weight;
  auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) {
    require<std::logic_error>(!is_capturing(weight.device()), call, ": parameter ", entry.parameter,
                              " has had no step yet; run one before capturing a CUDA graph");
    found = optimizer.state()
                .emplace(parameter.unsafeGetTensorImpl(),
                         FusedParamState::zeros_for(weight, entry.method))
                .first;
  }
  auto* state = dynamic_cast<FusedParamState*>(found->second.get());
  if (state == nullptr || !state->fits(weight, entry.method)) {
    throw std::logic_error(c10::str(call, ": the optimizer's state does not fit parameter ",
                                    entry.parameter, " of shape ", weight.sizes(),
                                    "; after resizing a parameter, erase its entry in state()"));
  }
  state->follow(weight, entry.method);
  return *state;
}

}  // namespace

std::vector<std::size_t> overlapping(const std::vector<Entry>& entries,
                                     at::Tensor Entry::* member) {
  struct Range {
    std::uintptr_t begin, end;
    std::size_t place;
  };
  std::vector<Range> ranges;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const at::Tensor& tensor = entries[i].*member;
    // Sorting is spared for a tensor that alone uses its storage, unless that very tensor may be in
    // two entries. Weights never are. A gradient that is not has two owners, parameter and entry.
    const bool listed_once = member == &Entry::weight || tensor.use_count() <= 2;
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

void Entries::share_among_ranks(const std::vector<at::Tensor>& parameters) {
  for (Entry& entry : entries)
    entry.norm_share = distributed::share_of(parameters[entry.parameter]);
}

void Entries::own_gradients() const {
  for (const Entry& entry : entries) static_cast<void>(entry.grad.mutable_data_ptr());
}

void Entries::finish_writing() const {
  for (const Entry& entry : entries) {
    const at::Tensor& written = entry.weight.defined() ? entry.weight : entry.grad;
    if (!written.is_inference()) written.unsafeGetTensorImpl()->bump_version();
  }
  for (const auto& [original, stand_in] : stand_ins) original.copy_(stand_in);
}

Entries gather_gradients(const std::vector<at::Tensor>& parameters, Access access,
                         const char* call) {
  Entries result;
  result.entries.reserve(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].grad().defined()) continue;
    at::Tensor values = gradient_values(parameters[i], access);
    require_supported(values, i, call);
    if (!is_plain(values)) {
      values =
          result.stand_ins.emplace_back(values, plain_copy(values, values.scalar_type())).second;
    }
    result.entries.push_back({.parameter = i, .grad = std::move(values)});
  }
  if (access == Access::kWrite) {
    // Autograd can hand two parameters views of one gradient, as in a.view(n) + b.view(n).
    for (const std::size_t place : overlapping(result.entries, &Entry::grad)) {
      Entry& entry = result.entries[place];
      const at::Tensor& parameter = parameters[entry.parameter];
      parameter.mutable_grad() = parameter.grad().clone();
      entry.grad = gradient_values(parameter, access);
    }
    result.own_gradients();
  }
  return result;
}

Entries gather_for_update(torch::optim::Optimizer& optimizer, Masters* masters, const char* call) {
  Entries result;
  std::size_t count = 0;
  for (const auto& group : optimizer.param_groups()) {
    const FusedOptions& options = fused_options(group, call);
    options.check(call);  // set_lr takes anything
    result.entries.reserve(result.entries.size() + group.params().size());
    for (const at::Tensor& parameter : group.params()) {
      const std::size_t index = count++;
      const at::Tensor& grad = parameter.grad();
      if (!grad.defined()) continue;
      require_updatable(parameter, grad, index, call);

      Entry entry{.parameter = index,
                  .group = static_cast<std::int32_t>(result.groups.size()),
                  .weight = parameter,
                  .method = options.method_for(parameter, call),
                  .options = &options};
      // A gradient of another type than its weight must not be rounded to 16 bits on the way.
      const c10::ScalarType grad_type = grad.scalar_type() == parameter.scalar_type()
                                            ? parameter.scalar_type()
                                            : moment_type(parameter.scalar_type());
      const bool has_master = masters != nullptr && is_narrow(parameter);
      const c10::ScalarType type = has_master ? parameter.scalar_type() : grad_type;
      if (!is_plain(parameter) || type != parameter.scalar_type()) {
        require(at::has_internal_overlap(parameter) != at::MemOverlap::Yes, call, ": parameter ",
                index, " is an expanded view, whose elements share memory; clone it");
        // Where it can, it keeps the order in memory, which compact state's groups follow.
        entry.weight = is_plain(parameter) ? laid_out_like(parameter, parameter, type)
                                           : plain_copy(parameter, type);
        result.stand_ins.emplace_back(parameter, entry.weight);
      }
      entry.grad = laid_out_like(entry.weight, grad, grad_type);
      const FusedParamState& state = state_for(optimizer, parameter, entry, call);
      entry.exp_avg = state.exp_avg;
      entry.exp_avg_sq = state.exp_avg_sq;
      entry.step = state.step;
      entry.scales = state.scales;
      entry.direction = state.direction;
      if (has_master && takes_remainder(entry.method, type)) {
        entry.remainder = masters->remainder(parameter, entry.weight);
      } else if (masters != nullptr) {
        entry.master = masters->stored(parameter, entry.weight);
      }
      result.entries.push_back(std::move(entry));
    }
    result.groups.push_back(options.hyper);
  }
  for (const std::size_t place : overlapping(result.entries, &Entry::weight)) {
    require(
        false, call, ": parameter ", result.entries[place].parameter,
        " shares memory with another parameter; tie weights by using one tensor in both places");
  }
  return result;
}

}  // namespace ampengine::detail
