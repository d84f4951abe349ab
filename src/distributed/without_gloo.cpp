#include "distributed/back_ends.h"

namespace ampengine::distributed {

void require_gloo() {
  throw std::runtime_error(
      "init_distributed: this ampengine was built without Gloo, which several ranks need. Use a "
      "LibTorch that has it, "
      "install Gloo's headers (libgloo-dev), and build again");
}

c10::intrusive_ptr<c10d::Backend> make_gloo(const BackEndSettings& /*settings*/) {
  require_gloo();
  return {};
}

}  // namespace ampengine::distributed
