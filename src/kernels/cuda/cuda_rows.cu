// Launches the row kernels. A kernel that reduces gets a block for each item. The others get as
// many threads for an item as it has pieces, and so several items in a block.
#include "kernels/cuda/block_team.h"
#include "kernels/cuda/check.h"
#include "kernels/cuda/cuda_backend.h"

namespace ampengine::kernels::cuda {
namespace {

/// The loss reads each long row three times. With one or two large blocks on a multiprocessor, its
/// rows stay in the cache between those passes.
template <class Kernel>
constexpr int kMostThreads = std::is_base_of_v<CrossEntropy, Kernel> ? 1024 : 256;

// Without the second bound, ptxas spills a few registers to fit one more block.
template <class Kernel>
__global__ void __launch_bounds__(kMostThreads<Kernel>, 1)
    run_teams(const Kernel kernel, const std::int64_t items, const bool aligned) {
  const std::int64_t item = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (item >= items) return;  // never in a block that reduces
  kernel(BlockTeam{.member = static_cast<int>(threadIdx.x),
                   .size = static_cast<int>(blockDim.x),
                   .aligned = aligned},
         item);
}

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

template <class Kernel>
void launch_teams(Kernel kernel, Stream stream) {
  // The fewest rounds over the row, and the fewest threads that need no more.
  const std::int64_t pieces = divide_up(kernel.rows.width, kPieceWidth);
  const std::int64_t needed = divide_up(pieces, divide_up(pieces, kMostThreads<Kernel>));
  const std::int64_t team =
      Kernel::kReduces ? divide_up(needed, kWarpThreads) * kWarpThreads : needed;
  const std::int64_t teams = Kernel::kReduces ? 1 : kMostThreads<Kernel> / team;
  std::int64_t items = kernel.rows.items();
  bool aligned = kernel.aligned();
  void* arguments[] = {&kernel, &items, &aligned};
  check(cudaLaunchKernel(run_teams<Kernel>, dim3(static_cast<unsigned>(divide_up(items, teams))),
                         dim3(static_cast<unsigned>(team), static_cast<unsigned>(teams)), arguments,
                         0, static_cast<cudaStream_t>(stream)),
        "to launch a layer's kernel");
}

}  // namespace

void run_rows(const AnyRowKernel& any, Stream stream) {
  visit_typed(any, [&](const auto& kernel) { launch_teams(kernel, stream); });
}

}  // namespace ampengine::kernels::cuda
