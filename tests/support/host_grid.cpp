#include "support/host_grid.h"

namespace ampengine::test {

const kernels::Backend& host_grid_backend() {
  static const kernels::cuda::GridBackend<HostLauncher> backend;
  return backend;
}

}  // namespace ampengine::test
