#include "runtime/cublas_lt.h"

#if defined(AMPENGINE_WITH_CUDA) && __has_include(<cublasLt.h>)
#include <c10/cuda/CUDAGuard.h>
#include <cublasLt.h>

#include <map>
#include <memory>
#include <mutex>

#include "base/require.h"
#include "runtime/devices.h"

// These bind to the cuBLASLt that LibTorch has loaded, so the process never holds two versions.
// They are null if LibTorch has its own linked in statically.
#pragma weak cublasLtCreate
#pragma weak cublasLtMatmul
#pragma weak cublasLtMatmulAlgoGetHeuristic
#pragma weak cublasLtMatmulDescCreate
#pragma weak cublasLtMatmulDescDestroy
#pragma weak cublasLtMatmulDescSetAttribute
#pragma weak cublasLtMatmulPreferenceCreate
#pragma weak cublasLtMatmulPreferenceDestroy
#pragma weak cublasLtMatmulPreferenceSetAttribute
#pragma weak cublasLtMatrixLayoutCreate
#pragma weak cublasLtMatrixLayoutDestroy

namespace ampengine::detail {
namespace {

template <class Opaque>
using Descriptor = std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)>;

void check_cublas(cublasStatus_t status) {
  require<std::runtime_error>(status == CUBLAS_STATUS_SUCCESS,
                              "linear_gelu: cuBLASLt failed with status ",
                              static_cast<int>(status));
}

/// Threads may share one. It is made at the first call, which a CUDA graph's warm-up step makes.
cublasLtHandle_t handle_of(c10::Device device) {
  static std::mutex mutex;
  static auto& handles = *new std::map<c10::DeviceIndex, cublasLtHandle_t>;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device.index()];
  if (handle == nullptr) check_cublas(cublasLtCreate(&handle));
  return handle;
}

/// cuBLASLt's matrices are column-major, so it sees each contiguous tensor transposed.
Descriptor<cublasLtMatrixLayoutOpaque_t> layout_of(const at::Tensor& matrix) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_cublas(cublasLtMatrixLayoutCreate(
      &layout, matrix.scalar_type() == at::kHalf ? CUDA_R_16F : CUDA_R_16BF, matrix.size(1),
      matrix.size(0), matrix.size(1)));
  return {layout, cublasLtMatrixLayoutDestroy};
}

/// output^T = weight x^T, which puts the bias along the rows, where the epilogue wants it.
Descriptor<cublasLtMatmulDescOpaque_t> describe_epilogue(const at::Tensor& bias,
                                                         const at::Tensor& before_gelu) {
  cublasLtMatmulDesc_t created = nullptr;
  check_cublas(cublasLtMatmulDescCreate(&created, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  Descriptor<cublasLtMatmulDescOpaque_t> operation(created, cublasLtMatmulDescDestroy);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto value) {
    check_cublas(cublasLtMatmulDescSetAttribute(created, attribute,
                                                static_cast<const void*>(&value), sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (bias.defined()) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.const_data_ptr());
  if (before_gelu.defined()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE,
        bias.defined() ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, before_gelu.mutable_data_ptr());
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, before_gelu.size(1));
  } else {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE,
        bias.defined() ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU);
  }
  return operation;
}

Descriptor<cublasLtMatmulPreferenceOpaque_t> kernel_preference() {
  cublasLtMatmulPreference_t created = nullptr;
  check_cublas(cublasLtMatmulPreferenceCreate(&created));
  Descriptor<cublasLtMatmulPreferenceOpaque_t> preference(created, cublasLtMatmulPreferenceDestroy);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto value) {
    check_cublas(cublasLtMatmulPreferenceSetAttribute(created, attribute, &value, sizeof(value)));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{32} << 20U);  // advised for an H100
  // A kernel that splits the sum must add the parts in fp32.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  return preference;
}

}  // namespace

bool gemm_with_gelu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                    const at::Tensor& output, const at::Tensor& before_gelu) {
  if (&cublasLtMatmul == nullptr) return false;
  // The heuristic takes every address to be aligned so. LibTorch's allocations are.
  constexpr std::uintptr_t kAlignment = 256;
  for (const at::Tensor* tensor : {&x, &weight, &bias}) {
    if (tensor->defined() &&
        reinterpret_cast<std::uintptr_t>(tensor->const_data_ptr()) % kAlignment != 0)
      return false;
  }
  if (weight.size(0) % 8 != 0 || weight.size(1) % 8 != 0) return false;

  const c10::cuda::CUDAGuard guard(x.device());
  cublasLtHandle_t handle = handle_of(x.device());
  const auto operation = describe_epilogue(bias, before_gelu);
  const auto a = layout_of(weight);
  const auto b = layout_of(x);
  const auto d = layout_of(output);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  if (cublasLtMatmulAlgoGetHeuristic(handle, operation.get(), a.get(), b.get(), d.get(), d.get(),
                                     kernel_preference().get(), 1, &best,
                                     &found) != CUBLAS_STATUS_SUCCESS ||
      found == 0) {
    return false;
  }
  const at::Tensor workspace =
      x.new_empty({static_cast<std::int64_t>(best.workspaceSize)}, at::kByte);
  const float one = 1;
  const float zero = 0;
  const cublasStatus_t status =
      cublasLtMatmul(handle, operation.get(), &one, weight.const_data_ptr(), a.get(),
                     x.const_data_ptr(), b.get(), &zero, output.const_data_ptr(), d.get(),
                     output.mutable_data_ptr(), d.get(), &best.algo, workspace.mutable_data_ptr(),
                     best.workspaceSize, static_cast<cudaStream_t>(current_stream(x.device())));
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  check_cublas(status);
  return true;
}

}  // namespace ampengine::detail
#else
bool ampengine::detail::gemm_with_gelu(const at::Tensor& /*x*/, const at::Tensor& /*weight*/,
                                       const at::Tensor& /*bias*/, const at::Tensor& /*output*/,
                                       const at::Tensor& /*before_gelu*/) {
  return false;
}
#endif
