#pragma once

#include <ATen/core/Tensor.h>

#include <type_traits>
#include <vector>

#include "ampengine/detail/apply_plan.h"

namespace ampengine {
namespace detail {
template <class>
using TensorListFor = std::vector<at::Tensor>;
}

// The two compilers give the template different bodies, so it must have different symbols.
#ifdef __CUDACC__
inline namespace with_cuda {
#else
inline namespace without_cuda {
#endif

/// Calls `function` once for each element of the lists, which hold tensors of the same shapes on
/// one device. Name each list's element type, with `const` if it is only read:
///
///     multi_tensor_apply<float, const float>([](float& mean, float x) { mean += (x - mean) / 100;
///     }, means, weights);
///
/// On the CPU it runs on all threads. For CUDA tensors call it from a .cu file, with a
/// `__host__ __device__` function: it is then one launch on the current stream.
template <class... Types, class Function>
void multi_tensor_apply(const Function& function, const detail::TensorListFor<Types>&... lists) {
  static_assert(sizeof...(Types) > 0, "multi_tensor_apply: name each list's element type");
  detail::ApplyKernels kernels;
  kernels.on_cpu = [&](const detail::ApplyTable& table, std::int64_t chunk) {
    detail::apply_to_chunk<Types...>(function, table, chunk, 0, 1,
                                     std::index_sequence_for<Types...>());
  };
#ifdef __CUDACC__
  kernels.on_cuda = [&](const detail::ApplyTable& table, void* stream) -> const char* {
    detail::apply_kernel<Function, Types...>
        <<<static_cast<unsigned>(table.chunk_count), detail::kApplyThreads, 0,
           static_cast<cudaStream_t>(stream)>>>(function, table);
    const cudaError_t status = cudaGetLastError();
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
  };
#endif
  detail::apply_to_lists({{&lists, c10::CppTypeToScalarType<std::remove_const_t<Types>>::value,
                           !std::is_const_v<Types>}...},
                         kernels);
}

}  // namespace with_cuda or without_cuda

// These take fp32, fp16, bf16 and fp64 tensors on any devices, from any file. One that is listed
// twice counts once.
void multi_tensor_scale(const std::vector<at::Tensor>& tensors, double factor);
/// The joint L2 norm of all the tensors, summed in fp64. Waits for the GPU.
double multi_tensor_l2norm(const std::vector<at::Tensor>& tensors);

}  // namespace ampengine
