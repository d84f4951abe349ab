#include "runtime/libtorch_gemm.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include <climits>

#include "runtime/cublas_lt.h"
#include "runtime/devices.h"

// MKL's, which libtorch_cpu.so exports on x86. Being weak, it is null elsewhere.
extern "C" __attribute__((weak)) void cblas_gemm_bf16bf16f32(int layout, int a_order, int b_order,
                                                             int m, int n, int k, float alpha,
                                                             const void* a, int a_stride,
                                                             const void* b, int b_stride,
                                                             float beta, float* c, int c_stride);

namespace ampengine::detail {
namespace {

/// out = alpha a b + beta addend, where a and b have one type. The addend may be undefined.
struct OneProduct {
  at::Tensor a, b, addend;
  double alpha, beta;
};

/// For an `out` of the operands' type.
void multiply_natively(const OneProduct& p, at::Tensor out) {
  const bool batched = out.dim() == 3;
  if (!p.addend.defined() && p.alpha == 1) {
    batched ? at::bmm_out(out, p.a, p.b) : at::mm_out(out, p.a, p.b);
    return;
  }
  const at::Tensor addend = p.addend.defined() ? p.addend.to(out.scalar_type()) : out;
  const double beta = p.addend.defined() ? p.beta : 0;
  batched ? at::baddbmm_out(out, addend, p.a, p.b, beta, p.alpha)
          : at::addmm_out(out, addend, p.a, p.b, beta, p.alpha);
}

bool has_dense_rows(const at::Tensor& matrix) {
  return matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1) && matrix.stride(0) <= INT_MAX;
}

/// For bf16 operands and an fp32 `out` on the CPU. Returns false if MKL cannot take them.
bool multiply_by_mkl(const OneProduct& p, const at::Tensor& out) {
  if (!has_mkl_bf16_gemm() || out.dim() != 2 || out.numel() == 0 || p.a.size(1) == 0 ||
      std::max({out.size(0), out.size(1), p.a.size(1)}) > INT_MAX) {
    return false;
  }
  if (!has_dense_rows(out)) {
    const at::Tensor addend = p.addend.defined() ? p.addend.expand(out.sizes()).t() : p.addend;
    return has_dense_rows(out.t()) &&
           multiply_by_mkl({p.b.t(), p.a.t(), addend, p.alpha, p.beta}, out.t());
  }
  constexpr int kRowMajor = 101, kAsItIs = 111, kTransposed = 112;  // CBLAS's constants
  const auto stored = [&](const at::Tensor& matrix) {
    if (has_dense_rows(matrix)) return std::pair(matrix, kAsItIs);
    if (has_dense_rows(matrix.t())) return std::pair(matrix.t(), kTransposed);
    return std::pair(matrix.new_empty(matrix.sizes()).copy_(matrix), kAsItIs);
  };
  const auto [a, a_order] = stored(p.a);
  const auto [b, b_order] = stored(p.b);
  if (p.addend.defined() && p.addend.const_data_ptr() != out.const_data_ptr()) out.copy_(p.addend);
  const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
  at::internal::lazy_init_num_threads();  // MKL's count belongs to the thread
  cblas_gemm_bf16bf16f32(kRowMajor, a_order, b_order, narrow(out.size(0)), narrow(out.size(1)),
                         narrow(p.a.size(1)), static_cast<float>(p.alpha), a.const_data_ptr(),
                         narrow(a.stride(0)), b.const_data_ptr(), narrow(b.stride(0)),
                         p.addend.defined() ? static_cast<float>(p.beta) : 0.0F,
                         out.mutable_data_ptr<float>(), narrow(out.stride(0)));
  return true;
}

/// For bf16 operands and an fp32 `out` on a GPU. Returns false if cuBLAS cannot take them.
bool multiply_by_cublas(const OneProduct& p, at::Tensor out) {
  constexpr int kFirstWithBf16 = 80;
  if (cuda_architecture(out.device()) < kFirstWithBf16 || out.dim() != 2) return false;
  // LibTorch would take an addend of another shape for a bias, which must be in bf16.
  if (p.addend.defined() && p.addend.const_data_ptr() != out.const_data_ptr()) out.copy_(p.addend);
  at::addmm_out(out, out, p.a, p.b, at::kFloat, p.addend.defined() ? p.beta : 0, p.alpha);
  return true;
}

/// a b for an fp32 result, with 16-bit operands.
at::Tensor wide_product(const at::Tensor& a, const at::Tensor& b) {
  if (a.is_cuda() && a.scalar_type() == at::kHalf &&
      !at::globalContext().allowFP16AccumulationCuBLAS())
    return at::mm(a, b, at::kFloat);
  return a.to(at::kFloat).matmul(b.to(at::kFloat));
}

void multiply(const OneProduct& p, at::Tensor out, bool in_fp32, bool overflows_as_fp16) {
  if (!in_fp32 && out.dtype() == p.a.dtype()) return multiply_natively(p, out);
  if (!in_fp32 && p.a.scalar_type() == at::kBFloat16 && out.scalar_type() == at::kFloat &&
      (out.is_cpu() ? multiply_by_mkl(p, out) : multiply_by_cublas(p, out))) {
    return;
  }
  at::Tensor sums = wide_product(p.a, p.b);
  if (overflows_as_fp16) sums = at::where(sums.to(at::kHalf).isinf(), sums.mul(HUGE_VAL), sums);
  if (p.alpha != 1) sums.mul_(p.alpha);
  p.addend.defined() ? at::add_out(out, sums, p.addend, p.beta) : out.copy_(sums);
}

/// Whether cuBLASLt's epilogue can take it: gelu(x weight^T + bias), and no more.
bool is_linear_layer(const Gemm& product, const OneProduct& p, const at::Tensor& out) {
  return out.is_cuda() && out.dim() == 2 && out.is_contiguous() && out.dtype() == p.a.dtype() &&
         c10::isReducedFloatingType(product.dtype) && !product.a2.defined() && p.alpha == 1 &&
         (!p.addend.defined() || (p.beta == 1 && p.addend.sizes() == out.sizes().slice(1) &&
                                  p.addend.dtype() == out.dtype()));
}

}  // namespace

bool has_mkl_bf16_gemm() { return &cblas_gemm_bf16bf16f32 != nullptr; }

void libtorch_gemm(const Gemm& product, const MatrixRef& to, bool in_fp32) {
  const c10::NoGradGuard no_grad;
  at::Tensor out = to.tensor();
  OneProduct p{.a = product.a.rounded_to(product.dtype),
               .b = product.b.rounded_to(product.dtype),
               .addend = product.beta != 0 ? product.addend.tensor() : at::Tensor(),
               .alpha = product.alpha,
               .beta = product.beta};
  at::Tensor sums = product.before_gelu.defined() ? product.before_gelu.tensor() : out;
  if (product.gelu && is_linear_layer(product, p, out) &&
      gemm_with_gelu(p.a.contiguous(), p.b.t().contiguous(),
                     p.addend.defined() ? p.addend.contiguous() : p.addend, out,
                     product.before_gelu.tensor())) {
    return;
  }
  if (product.a2.defined()) {  // the second product, which is the small one, becomes the addend
    const at::Tensor first = in_fp32 ? at::empty_like(sums, at::kFloat) : sums;
    multiply({product.a2.rounded_to(product.dtype), product.b2.rounded_to(product.dtype), p.addend,
              p.alpha, p.beta},
             first, in_fp32, product.overflows_as_fp16);
    p.addend = first;
    p.beta = 1;
  }
  multiply(p, sums, in_fp32, product.overflows_as_fp16);
  if (product.gelu) at::gelu_out(out, sums, "tanh");
}

}  // namespace ampengine::detail
