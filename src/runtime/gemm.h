// Matrix multiplication (GEMM) on tensors. `gemm` is the only caller of a matmul kernel, ours or a
// library's, and `choose_kernel` the only place that picks one.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/gemm/gemm.h"
#include "runtime/matrix_ref.h"

namespace ampengine::detail {

/// activation(alpha (a b + a2 b2) + beta addend), for matrices or for batches of them. The sums are
/// in fp32, and are rounded once, to the output's type: that of the product, or fp32.
struct Gemm {
  MatrixRef a;  ///< (M, K)
  MatrixRef b;  ///< (K, N)
  /// The operands are rounded to this type as they are read, so an fp32 weight needs no cast.
  c10::ScalarType dtype;
  bool int8 = false;  ///< The product may be computed in 8 bits, where that is faster.
  MatrixRef a2 = {};  ///< An optional second product, with a K of its own.
  MatrixRef b2 = {};
  MatrixRef addend = {};  ///< Optional, and broadcast. It may be the output.
  double alpha = 1;
  double beta = 1;
  bool overflows_as_fp16 = false;  ///< These three are as in kernels/gemm/epilogue.h.
  bool gelu = false;
  MatrixRef before_gelu = {};
  /// The caller knows that the result is. Our kernel then works out little more than half of it.
  /// The addend must not be the output, and no cast can be kept.
  bool is_symmetric = false;
};

/// The shapes must agree. All tensors but `a` and `b` must be `is_readable`, or empty. It records
/// no autograd history, and the caller must keep autocast away from it.
void gemm(const Gemm& product, const MatrixRef& out);

/// For 16-bit operands that are no matrices in memory. It always runs on our CPU kernel.
void gemm(const kernels::cpu::GemmProblem& problem);

/// `gemm` on our CPU kernel in this format, whatever the shape. Tests call it.
void gemm_in(const kernels::cpu::GemmFormat& format, const Gemm& product, const MatrixRef& out);

/// Whether the tensor has values, and its memory holds them as they are.
bool is_readable(const at::Tensor& tensor);

enum class GemmKernel : std::uint8_t {
  kInt8,  ///< The first four are our own, by their operand format.
  kInt16,
  kBf16,
  kFp32,
  kLibTorch,        ///< MKL, oneDNN or cuBLAS, in the product's type.
  kLibTorchInFp32,  ///< oneDNN or MKL on fp32 copies of 16-bit operands.
};
inline bool is_own(GemmKernel kernel) { return kernel < GemmKernel::kLibTorch; }

struct GemmShape {
  std::int64_t m, n, k;
};

/// It looks at its arguments, the processor and the environment alone, so that a run repeats.
GemmKernel choose_kernel(c10::Device device, c10::ScalarType dtype, c10::ScalarType out_dtype,
                         GemmShape shape, bool int8 = false);

/// Whether our kernel takes the CPU's ordinary products in `dtype`. If not, LibTorch's convolutions
/// and recurrent layers are the faster ones too.
bool has_own_matmul(c10::ScalarType dtype);

/// Whether the CPU lacks instructions for 16-bit `dtype`, so that LibTorch is faster in fp32.
bool cpu_needs_widening(c10::ScalarType dtype);

}  // namespace ampengine::detail
