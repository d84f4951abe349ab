// What a .cu file gets from nvcc and CUDA's runtime, for compiling it as plain C++. Each CUDA
// thread of a block is then a thread of the host, which the sanitizers can watch. Add to this file
// what a new kernel needs.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <utility>

#include "cuda/emulator/blocks.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's names
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__               \
  emulator::use_shared_memory(); \
  static

using emulator::blockDim;
using emulator::blockIdx;
using emulator::dim3;
using emulator::gridDim;
using emulator::threadIdx;
inline constexpr int warpSize = emulator::kWarpSize;

struct __attribute__((aligned(8), may_alias)) uint2 {
  unsigned x, y;
};
struct __attribute__((aligned(16), may_alias)) uint4 {
  unsigned x, y, z, w;
};

template <class T>
T __ldcg(const T* from) {
  return *from;
}
template <class T>
void __stcg(T* to, T value) {
  *to = value;
}
inline double cospi(double x) { return std::cos(M_PI * x); }

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(unsigned mask = ~0U) { emulator::sync_warp(mask); }

template <class T>
T __shfl_sync(unsigned mask, T value, int from) {
  using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
  return std::bit_cast<T>(
      static_cast<Bits>(emulator::shuffle(mask, std::bit_cast<Bits>(value), from % warpSize)));
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance) {
  const int lane = emulator::lane();
  return __shfl_sync(mask, value, lane + distance < warpSize ? lane + distance : lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, emulator::lane() ^ lane_mask);
}

enum cudaError_t : std::uint8_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaStreamCaptureStatus : std::uint8_t { cudaStreamCaptureStatusNone };
using cudaStream_t = struct CUstream_st*;
struct cudaFuncAttributes {
  int binaryVersion;  // NOLINT(readability-identifier-naming)
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t /*error*/) { return "invalid configuration"; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, Kernel* /*kernel*/) {
  return cudaSuccess;
}
inline cudaError_t cudaStreamGetCaptureInfo(cudaStream_t /*stream*/,
                                            cudaStreamCaptureStatus* status,
                                            unsigned long long* /*id*/) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

/// Returns when the grid has finished. There is no dynamic shared memory.
template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  if (grid.count() == 0 || block.count() == 0 || block.count() > 1024 || shared_bytes != 0)
    return cudaErrorInvalidConfiguration;
  const auto next = [&] { return *arguments++; };
  const std::tuple<Parameters...> values{*static_cast<const Parameters*>(next())...};
  emulator::streams_of_launches.push_back(stream);
  emulator::run_grid(grid, block, [&] { std::apply(kernel, values); });
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
