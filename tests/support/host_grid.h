#pragma once

#include <cstdint>

#include "kernels/cuda/grid.h"

namespace ampengine::test {

/// Runs a CUDA grid on the host, last block and last thread first: a kernel may count on no order.
struct HostLauncher {
  static constexpr const char* kName = "CUDA grid on the host";

  template <class Kernel>
  static void launch(const Kernel& kernel, std::int64_t blocks, kernels::Stream /*stream*/) {
    for (std::int64_t block = blocks - 1; block >= 0; --block) {
      [[maybe_unused]] kernels::Sums sum;
      for (int thread = kernels::cuda::kBlockThreads - 1; thread >= 0; --thread) {
        if constexpr (Kernel::kReduces) {
          sum = kernels::merge(sum, kernel.run(block, thread));
        } else {
          static_cast<void>(kernel.run(block, thread));
        }
      }
      if constexpr (Kernel::kReduces) kernel.finish(block, sum);
    }
  }
};

const kernels::Backend& host_grid_backend();

}  // namespace ampengine::test
