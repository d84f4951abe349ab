#include "hooks/dispatch.h"

#include <algorithm>

namespace ampengine::detail {

// Operators without a kernel of ours pass straight through the key.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
TORCH_LIBRARY_IMPL(_, AutocastIPU, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

AutocastState::AutocastState()
    : keys_(c10::impl::tls_local_dispatch_key_set()),
      caching_(at::autocast::is_autocast_cache_enabled()) {
  std::ranges::transform(kDevices, dtypes_.begin(), at::autocast::get_autocast_dtype);
}

void AutocastState::restore() const {
  c10::impl::_force_tls_local_dispatch_key_set(keys_);
  for (std::size_t i = 0; i < kDevices.size(); ++i)
    at::autocast::set_autocast_dtype(kDevices[i], dtypes_[i]);
  at::autocast::set_autocast_cache_enabled(caching_);
}

}  // namespace ampengine::detail
