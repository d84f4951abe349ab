#include "optim/gather_ready.h"

#include <algorithm>

#include "optim/param_state.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

/// With fewer tensors than this, a loop over them is not worth waking a thread for.
constexpr std::int64_t kTensorsForAThread = 512;

/// The tensors that only ampengine can replace, and so need no other check than their identity.
auto kept_tensors(const Param& param, const FusedParamState& state, bool has_master) {
  static const at::Tensor none;
  const Master& master = param.record.master;
  const at::Tensor& digits = !has_master                  ? none
                             : master.remainder.defined() ? master.remainder
                                                          : master.values;
  const auto& [first, second, third] = state.arrays;
  return std::array{&first, &second, &third, &state.step, &digits, &param.average};
}

bool is_as_cached(const at::Tensor& tensor, c10::ScalarType type, const CachedRow& cached) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.scalar_type() == type &&
         tensor.is_contiguous() && is_plain(tensor) && tensor.device() == cached.device &&
         tensor.sizes() == at::IntArrayRef(cached.sizes);
}

/// Null if the parameter must take the slow way.
const CachedRow* reuse_row(Param& param, const FusedGroup& group, std::size_t state_in_use) {
  const at::Tensor& weight = param.weight;
  if (!param.cached) return nullptr;
  CachedRow& cached = *param.cached;
  const auto found = group.optimizer->state().find(weight.unsafeGetTensorImpl());
  const auto* state = found != group.optimizer->state().end()
                          ? dynamic_cast<const FusedParamState*>(found->second.get())
                          : nullptr;
  const auto is_same = [](const at::Tensor* tensor, const CachedRow::Weak& weak) {
    return tensor->unsafeGetTensorImpl() == weak._unsafe_get_target();
  };
  if (state == nullptr || !is_as_cached(weight, cached.weight_type, cached) ||
      !is_as_cached(weight.grad(), cached.grad_type, cached) || weight.storage().use_count() != 1 ||
      cached.row.rule != group.options->rule_for(weight, "step") ||
      !state->has_arrays(state_in_use) ||
      !std::ranges::equal(kept_tensors(param, *state, is_narrow(weight)), cached.tensors,
                          is_same)) {
    return nullptr;
  }
  cached.row.grad = const_cast<void*>(weight.grad().const_data_ptr());
  cached.row.weight = weight.mutable_data_ptr();
  if (!weight.is_inference()) weight.unsafeGetTensorImpl()->bump_version();
  return &cached;
}

/// A parameter's tensors lie in many cache lines, each found through another, and with thousands of
/// parameters none is in the cache. So each link is fetched some parameters before the next.
void prefetch_links(const ParamStore& store, std::size_t index, std::size_t end) {
  constexpr std::size_t kAhead = 6;
  const auto fetch = []<class T>(const T* object) {
    for (std::size_t at = 0; at < sizeof(T); at += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(object) + at);
  };
  if (index + 3 * kAhead >= end) return;
  const auto weight = [&](std::size_t links) -> auto& {
    return store.weights()[index + links * kAhead];
  };
  fetch(weight(3).unsafeGetTensorImpl());
  fetch(store.params()[index + 3 * kAhead].get());
  fetch(weight(2).unsafeGetTensorImpl()->autograd_meta());
  fetch(weight(2).unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  fetch(weight(1).grad().unsafeGetTensorImpl());
}

}  // namespace

void cache_row(Param& param, const ParamTensors& tensors) {
  param.cached.reset();
  if (!tensors.weight.is_same(param.weight) || !tensors.grad.is_same(param.weight.grad()) ||
      !param.weight.is_contiguous() || tensors.state->scratch.defined()) {
    return;
  }
  const auto weak = [](const auto*... kept) {
    return std::array{CachedRow::Weak(kept->getIntrusivePtr())...};
  };
  param.cached = {
      .row = tensors.row(),
      .device = param.weight.device(),
      .weight_type = param.weight.scalar_type(),
      .grad_type = tensors.grad.scalar_type(),
      .sizes = at::DimVector(param.weight.sizes()),
      .tensors = std::apply(weak, kept_tensors(param, *tensors.state, is_narrow(param.weight)))};
}

void gather_ready(const ParamStore& store, const FusedGroup& group, std::span<ParamTensors> to) {
  // A device without kernels needs the tensors themselves.
  if (to.empty() || store.sharded()) return;
  const c10::Device device = store.weights()[group.begin].device();
  if (backend_for(device) == nullptr) return;
  const std::size_t state_in_use = group.options->state_in_use();
  const auto some = [&](std::int64_t begin, std::int64_t end) {
    for (auto i = static_cast<std::size_t>(begin); std::cmp_less(i, end); ++i) {
      prefetch_links(store, group.begin + i, group.begin + static_cast<std::size_t>(end));
      try {
        const CachedRow* row = reuse_row(*store.params()[group.begin + i], group, state_in_use);
        if (row != nullptr && row->device == device) to[i].ready = row;
      } catch (const std::exception&) {
        continue;  // a lazy clone cannot be copied on these threads, and takes the slow way
      }
    }
  };
  kernels::cpu::share_out(libtorch_threads(), std::ssize(to), kTensorsForAThread, some);
}

}  // namespace ampengine::detail
