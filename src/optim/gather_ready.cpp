#include "optim/gather_ready.h"

#include <array>

#include "optim/param_state.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

/// A parameter's tensors lie in some twenty cache lines, each found through another, and with many
/// parameters none is in the cache. So this many are fetched together, one link at a time.
constexpr std::size_t kFetchedTogether = 16;

void prefetch_object(const void* object, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes + 56; at += 64)
    __builtin_prefetch(static_cast<const char*>(object) + at);
}
void prefetch_tensor(const at::Tensor& tensor) {
  if (tensor.defined()) prefetch_object(tensor.unsafeGetTensorImpl(), sizeof(c10::TensorImpl));
}
void prefetch_storage(const at::Tensor& tensor) {
  if (tensor.defined())
    prefetch_object(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl(),
                    sizeof(c10::StorageImpl));
}

using FetchedStates = std::array<const FusedParamState*, kFetchedTogether>;

/// Null for a parameter without a gradient or a fused optimizer's state.
FetchedStates fetch_states(const torch::optim::Optimizer& optimizer,
                           std::span<const at::Tensor> block) {
  std::array<const torch::optim::OptimizerParamState*, kFetchedTogether> found{};
  for (const at::Tensor& parameter : block) prefetch_tensor(parameter);
  for (std::size_t i = 0; i < block.size(); ++i) {
    const auto entry = optimizer.state().find(block[i].unsafeGetTensorImpl());
    if (entry == optimizer.state().end()) continue;
    found[i] = entry->second.get();
    prefetch_object(found[i], sizeof(FusedParamState));
    prefetch_object(block[i].unsafeGetTensorImpl()->autograd_meta(), 64);
    prefetch_storage(block[i]);
  }
  FetchedStates states{};
  for (std::size_t i = 0; i < block.size(); ++i) {
    if (found[i] != nullptr && block[i].grad().defined())
      states[i] = dynamic_cast<const FusedParamState*>(found[i]);
  }
  for (const auto prefetch : {prefetch_tensor, prefetch_storage}) {
    for (std::size_t i = 0; i < block.size(); ++i) {
      if (states[i] == nullptr) continue;
      prefetch(block[i].grad());
      prefetch(states[i]->step);
      for (const at::Tensor& array : states[i]->arrays) prefetch(array);
    }
  }
  return states;
}

bool lies_like(const at::Tensor& weight, const at::Tensor& tensor, c10::ScalarType type) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.scalar_type() == type &&
         tensor.is_contiguous() && is_plain(tensor) && tensor.device() == weight.device() &&
         tensor.sizes() == weight.sizes();
}

bool is_ready(const at::Tensor& weight, const at::Tensor& master, const FusedParamState& state,
              const FusedOptions& options, bool needs_state) {
  const c10::ScalarType type = weight.scalar_type();
  if (!kernel_dtype(type) || !lies_like(weight, weight, type) ||
      !lies_like(weight, weight.grad(), type) || weight.storage().use_count() != 1 ||
      state.sharding || state.rule != options.rule_for(weight, "step") ||
      state.rule == kCompactAdam || rule_info(state.rule).has_scratch ||
      state.step.device() != weight.device() ||
      (master.defined() && !lies_like(weight, master, at::kFloat))) {
    return false;
  }
  if (!needs_state && !state.arrays[0].defined()) return true;
  return std::ranges::all_of(
      std::span(state.arrays).first(rule_info(state.rule).state.size()),
      [&](const at::Tensor& array) { return lies_like(weight, array, moment_type(type)); });
}

}  // namespace

void gather_ready(const torch::optim::Optimizer& optimizer, std::span<const at::Tensor> parameters,
                  const Masters* masters, const ParamTensors& first, std::span<ParamTensors> to) {
  const bool needs_state = first.options->needs_state();
  const auto gather = [&](std::size_t index, const FusedParamState& state) {
    const at::Tensor& weight = parameters[index];
    at::Tensor master = masters != nullptr ? masters->present_master(weight) : at::Tensor();
    if (masters != nullptr && (is_narrow(weight) ? !master.defined() : masters->has(weight)))
      return;
    if (!is_ready(weight, master, state, *first.options, needs_state)) return;
    ParamTensors& param = to[index];
    param = {.parameter = first.parameter + index,
             .group = first.group,
             .grad = weight.grad(),
             .weight = weight,
             .master = std::move(master),
             .state = &state,
             .options = first.options};
    param.ready.emplace(param.row(), weight.device());
  };
  const auto some = [&](std::int64_t begin, std::int64_t end) {
    for (auto at = static_cast<std::size_t>(begin); std::cmp_less(at, end);
         at += kFetchedTogether) {
      const auto block = parameters.subspan(at, std::min<std::size_t>(kFetchedTogether, end - at));
      const FetchedStates states = fetch_states(optimizer, block);
      for (std::size_t i = 0; i < block.size(); ++i) {
        try {
          if (states[i] != nullptr) gather(at + i, *states[i]);
        } catch (const std::exception&) {
          // A lazy clone cannot be copied on these threads. It, and any error, take the slow way.
          to[at + i] = {};
        }
      }
    }
  };
  kernels::cpu::share_out(libtorch_threads(), std::ssize(parameters), kTensorsForAThread, some);
}

}  // namespace ampengine::detail
