// `gemm` through the libraries that come with LibTorch. Only runtime/gemm.cpp calls this.
#pragma once

#include "runtime/gemm.h"

namespace ampengine::detail {

/// With `in_fp32`, it multiplies fp32 copies of the rounded operands.
void libtorch_gemm(const Gemm& product, const MatrixRef& to, bool in_fp32);

/// Whether LibTorch holds MKL, which gives the product of bf16 matrices in fp32, on AMX where there
/// is one. LibTorch's own CPU operators always round it to bf16.
bool has_mkl_bf16_gemm();

}  // namespace ampengine::detail
