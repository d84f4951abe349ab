// How ampengine sees a model's operators before LibTorch's CPU autocast does.
//
// A dispatch key holds one kernel for each operator, and AutocastCPU has LibTorch's. AutocastIPU
// has none, as no IPU back end is in use, and comes before it. So an `Autocast` scope on the CPU
// turns that key on for its thread, and the kernels in stock_ops.cpp, fp16_range.cpp and
// norm_parameters.cpp sit there. It is one of `c10::autocast_dispatch_keyset`, so whatever suspends
// all autocast suspends them too. Checked on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/TracerMode.h>
#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "ampengine/amp/autocast.h"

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

inline c10::DispatchKeySet after_autocast_key(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kAutocastKey);
}

/// CPU autocast's type, if it is on and the call comes from the model. Calls from inside one of
/// LibTorch's kernels, which run below autograd, count on LibTorch's own behaviour.
inline std::optional<c10::ScalarType> autocast_type_of_model_call() {
  const bool inside_kernel =
      c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality) &&
      !c10::InferenceMode::is_enabled();
  if (inside_kernel || !at::autocast::is_autocast_enabled(at::kCPU)) return std::nullopt;
  const c10::ScalarType type = at::autocast::get_autocast_dtype(at::kCPU);
  return type == at::kHalf || type == at::kBFloat16 ? std::optional(type) : std::nullopt;
}

}  // namespace ampengine::detail
