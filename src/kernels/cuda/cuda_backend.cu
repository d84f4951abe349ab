#include "kernels/cuda/check.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/grid.h"

namespace ampengine::kernels::cuda {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kBlockWarps = kBlockThreads / kWarpThreads;

/// Lane 0 gets the result. Every lane of the warp must call this.
__device__ Sums warp_merge(Sums value) {
  constexpr unsigned kAllLanes = 0xffffffffU;
#pragma unroll
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    Sums other;
    other.squares = __shfl_down_sync(kAllLanes, value.squares, distance);
    other.peak = __shfl_down_sync(kAllLanes, value.peak, distance);
    other.direction_squares = __shfl_down_sync(kAllLanes, value.direction_squares, distance);
    value = merge(value, other);
  }
  return value;
}

/// Thread 0 gets the result. Every thread of the block must call this, once.
__device__ Sums block_merge(Sums value) {
  __shared__ double sums[kBlockWarps][3];  // shared memory cannot have Sums's initialisers
  value = warp_merge(value);
  if (threadIdx.x % kWarpThreads == 0) {
    double* own = sums[threadIdx.x / kWarpThreads];
    own[0] = value.squares;
    own[1] = value.peak;
    own[2] = value.direction_squares;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
#pragma unroll
    for (int warp = 1; warp < kBlockWarps; ++warp) {
      value = merge(value, Sums{sums[warp][0], sums[warp][1], sums[warp][2]});
    }
  }
  return value;
}

// Three blocks to a multiprocessor allow 80 registers. A rule's pass that sums, or that works on
// compact state, needs more not to spill.
template <class Kernel>
constexpr int kResidentBlocks = 3;
template <class Pass>
constexpr int kResidentBlocks<ChunkKernel<Pass>> =
    Pass::kInGroups || (Pass::kHasSums && !std::is_same_v<Pass, ScanGradients>) ? 2 : 3;

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<Kernel>)
    run_grid(const Kernel kernel) {
  const auto thread = static_cast<int>(threadIdx.x);
  if constexpr (Kernel::kReduces) {
    const Sums sum = block_merge(kernel.run(blockIdx.x, thread));
    if (thread == 0) kernel.finish(blockIdx.x, sum);
  } else {
    static_cast<void>(kernel.run(blockIdx.x, thread));
  }
}

struct DeviceLauncher {
  static constexpr const char* kName = "CUDA";

  // A grid holds 2^31 - 1 blocks, and so 2^44 elements: more than any device's memory.
  template <class Kernel>
  static void launch(Kernel kernel, std::int64_t blocks, Stream stream) {
    void* arguments[] = {&kernel};
    check(cudaLaunchKernel(run_grid<Kernel>, dim3(static_cast<unsigned>(blocks)),
                           dim3(kBlockThreads), arguments, 0, static_cast<cudaStream_t>(stream)),
          "to launch an optimizer kernel");
  }
};

}  // namespace

const Backend& backend() {
  static const GridBackend<DeviceLauncher> instance;
  return instance;
}

int architecture() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, run_grid<DecideKernel>) == cudaSuccess)
    return attributes.binaryVersion;
  static_cast<void>(cudaGetLastError());
  return 0;
}

std::uint64_t capture_id(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id),
        "to query a stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;  // CUDA may count from 0
}

}  // namespace ampengine::kernels::cuda
