// The layout of c10d's options depends on nccl.h, so the build takes the one that came with
// LibTorch.
#ifdef AMPENGINE_WITH_NCCL
#define USE_C10D_NCCL
#include <c10/util/env.h>
// Newer versions of LibTorch have another back end for NCCL in place of the first.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#else
#define AMPENGINE_WITH_NCCL2
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#endif
#endif
#include "distributed/back_ends.h"

namespace ampengine::distributed {
#ifdef AMPENGINE_WITH_NCCL
#ifdef AMPENGINE_WITH_NCCL2
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#else
using NcclGroup = c10d::ProcessGroupNCCL;
#endif

void require_nccl() {}

c10::intrusive_ptr<c10d::Backend> make_nccl(const BackEndSettings& settings) {
  // By default c10d's watchdog ends the process on an error. With 2 it ends only the communicator,
  // and the next call here throws.
  c10::utils::set_env("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", /*overwrite=*/false);
  const auto options = NcclGroup::Options::create();
#ifdef AMPENGINE_WITH_NCCL2
  options->lazy_init = true;  // the first collective's tensor then gives the device
#endif
  options->timeout = settings.timeout;
  return c10::make_intrusive<NcclGroup>(settings.store, settings.rank, settings.size, options);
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

void drain_nccl(c10d::Backend& back_end) {
#ifdef AMPENGINE_WITH_NCCL2
  back_end.shutdown();  // it has no other call that waits
#else
  back_end.waitForPendingWorks();
#endif
}
}  // namespace ampengine::distributed
