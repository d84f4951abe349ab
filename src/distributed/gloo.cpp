// The one file that sees Gloo's headers. LibTorch does not ship them, so they may be older than the
// Gloo inside it: nothing of Gloo's own is called here.
#ifdef AMPENGINE_WITH_GLOO
#define USE_C10D_GLOO
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#endif
#include "distributed/back_ends.h"

namespace ampengine::distributed {
#ifdef AMPENGINE_WITH_GLOO
void require_gloo() {}

c10::intrusive_ptr<c10d::Backend> make_gloo(const BackEndSettings& settings) {
  using Gloo = c10d::ProcessGroupGloo;
  const bool chosen = settings.own_address.empty() || c10::utils::has_env("GLOO_SOCKET_IFNAME");
  const auto options = chosen ? Gloo::Options::create_default(settings.timeout)
                              : Gloo::Options::create(settings.timeout);
  if (!chosen) options->devices.push_back(Gloo::createDeviceForHostname(settings.own_address));
  return c10::make_intrusive<Gloo>(settings.store, settings.rank, settings.size, options);
}
#else
void require_gloo() {
  throw std::runtime_error(
      "init_distributed: this ampengine was built without Gloo, which several ranks need. Use a "
      "LibTorch that has it, install Gloo's headers (libgloo-dev), and build again");
}

c10::intrusive_ptr<c10d::Backend> make_gloo(const BackEndSettings& /*settings*/) {
  require_gloo();
  return {};
}
#endif
}  // namespace ampengine::distributed
