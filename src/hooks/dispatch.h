// The dispatch keys at which ampengine sees LibTorch's operators, and a thread's autocast state.
// Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <array>
#include <optional>

#include "ampengine/detail/thread_state.h"

/// Opens a block that registers kernels which see a model's calls before CPU autocast does.
///
/// A dispatch key holds one kernel for each operator, and AutocastCPU has LibTorch's. AutocastIPU
/// has none, as no IPU back end is in use, and comes before it. So any `Autocast` scope turns that
/// key on for its thread. Whatever suspends all autocast suspends it too. AutocastCUDA comes
/// earlier still, so on a GPU the kernels find autocast on only for operators that LibTorch does
/// not list.
#define AMPENGINE_BEFORE_AUTOCAST(library) TORCH_LIBRARY_IMPL(aten, AutocastIPU, library)
/// Registers kernels that autograd calls, in forward and in backward, on any device.
#define AMPENGINE_BELOW_AUTOGRAD(library) TORCH_LIBRARY_IMPL(aten, BackendSelect, library)

namespace ampengine::detail {

inline constexpr c10::DispatchKey kAutocastKey = c10::DispatchKey::AutocastIPU;

/// Returns the earlier state.
inline KeyState exchange_autocast_key(KeyState state) {
  const KeyState earlier{.included = c10::impl::tls_is_dispatch_key_included(kAutocastKey),
                         .excluded = c10::impl::tls_is_dispatch_key_excluded(kAutocastKey)};
  c10::impl::tls_set_dispatch_key_included(kAutocastKey, state.included);
  c10::impl::tls_set_dispatch_key_excluded(kAutocastKey, state.excluded);
  return earlier;
}

/// A scope's `matmul_dtype` is kept as the same key's autocast type, which LibTorch hands on to
/// other threads with the rest of autocast's state. Returns the earlier one.
inline c10::ScalarType exchange_matmul_type(c10::ScalarType type) {
  const c10::ScalarType earlier = at::autocast::get_autocast_dtype(at::kIPU);
  at::autocast::set_autocast_dtype(at::kIPU, type);
  return earlier;
}
inline bool multiplies_in_int8() {
  return at::autocast::get_autocast_dtype(at::kIPU) == at::kChar &&
         at::autocast::is_autocast_enabled(at::kCPU);
}

/// The keys with which a kernel of either kind passes its call on.
inline c10::DispatchKeySet after_autocast_key(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kAutocastKey);
}
inline c10::DispatchKeySet after_backend_select(c10::DispatchKeySet keys) {
  return keys &
         c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

/// Suspends autocast on all devices until the end of the scope.
struct NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

/// This thread's autocast settings at the time of construction.
class AutocastState {
 public:
  AutocastState();
  void restore() const;

 private:
  static constexpr std::array kDevices = {c10::kCPU, c10::kCUDA, c10::kXPU, c10::kMPS, c10::kIPU};

  c10::impl::LocalDispatchKeySet keys_;  ///< They hold whether autocast is on.
  std::array<c10::ScalarType, kDevices.size()> dtypes_{};
  bool caching_;
};

/// Calls from inside one of LibTorch's kernels, which run below autograd, count on LibTorch's own
/// behaviour.
inline bool is_model_call() {
  return !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality) ||
         c10::InferenceMode::is_enabled();
}

/// Autocast's type on the CPU or on CUDA, if it is on and the call comes from the model.
inline std::optional<c10::ScalarType> autocast_type_of_model_call(
    c10::DeviceType device = at::kCPU) {
  if ((device != at::kCPU && device != at::kCUDA) || !at::autocast::is_autocast_enabled(device) ||
      !is_model_call())
    return std::nullopt;
  const c10::ScalarType type = at::autocast::get_autocast_dtype(device);
  return type == at::kHalf || type == at::kBFloat16 ? std::optional(type) : std::nullopt;
}

}  // namespace ampengine::detail
