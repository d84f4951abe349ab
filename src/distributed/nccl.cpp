// The layout of c10d's options depends on nccl.h, so the build takes the one that came with
// LibTorch.
#ifdef AMPENGINE_WITH_NCCL
#define USE_C10D_NCCL
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif
#include "distributed/back_ends.h"

namespace ampengine::distributed {
#ifdef AMPENGINE_WITH_NCCL
void require_nccl() {}

c10::intrusive_ptr<c10d::Backend> make_nccl(const BackEndSettings& settings) {
  // By default c10d's watchdog ends the process on an error. With 2 it ends only the communicator,
  // and the next call here throws.
  c10::utils::set_env("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", /*overwrite=*/false);
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = settings.timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(settings.store, settings.rank, settings.size,
                                                     options);
}

bool nccl_has_watchdog() { return !c10d::getCvarBool(c10d::TORCH_NCCL_BLOCKING_WAIT, false); }
#else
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
#endif
}  // namespace ampengine::distributed
