#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace ampengine::kernels::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // reported here, so not again by the next caller
  throw std::runtime_error(std::string("ampengine: CUDA failed ") + doing + ": " +
                           cudaGetErrorString(status));
}

}  // namespace ampengine::kernels::cuda
