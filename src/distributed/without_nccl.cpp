#include "distributed/back_ends.h"

namespace ampengine::distributed {

void require_nccl() {
  throw std::runtime_error(
      "this ampengine was built without NCCL, which CUDA tensors need; build it with nvcc and a "
      "LibTorch that comes with NCCL");
}

c10::intrusive_ptr<c10d::Backend> make_nccl(const BackEndSettings& /*settings*/) {
  require_nccl();
  return {};
}

bool nccl_has_watchdog() { return false; }

}  // namespace ampengine::distributed
