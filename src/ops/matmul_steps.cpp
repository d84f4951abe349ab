#include "ops/matmul_steps.h"

#include "hooks/direct_gradient.h"
#include "ops/kernel_op.h"
#include "runtime/gemm.h"

namespace ampengine::detail {

void multiply_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b,
                   const at::Tensor& addend, double alpha) {
  if (out.stride(1) != 1 && out.stride(0) == 1)
    return multiply_into(out.t(), b.t(), a.t(), addend.defined() ? addend.t() : addend, alpha);
  // An fp16 gradient overflows where it would with any other kernel or device, so that the loss
  // scale and the precision report mean the same everywhere.
  const GemmOperands operands{
      .a = a,
      .b = b,
      .addend = addend,
      .alpha = alpha,
      .overflows_as_fp16 = a.scalar_type() == at::kHalf && out.scalar_type() != at::kHalf};
  if (choose_gemm(operands) == Gemm::kOwn) {
    cpu_gemm(operands, out);
    out.unsafeGetTensorImpl()->bump_version();
  } else if (out.dtype() != a.dtype()) {
    const at::Tensor gemm = at::mm(a, b);
    if (alpha != 1) gemm.mul_(alpha);
    addend.defined() ? at::add_out(out, addend, gemm) : out.copy_(gemm);
  } else if (addend.defined()) {
    at::addmm_out(out, addend, a, b, /*beta=*/1, alpha);
  } else {
    alpha == 1 ? at::mm_out(out, a, b) : at::addmm_out(out, out, a, b, /*beta=*/0, alpha);
  }
}

at::Tensor matrix_gradient(std::size_t input, const at::Tensor& a, const at::Tensor& b,
                           bool by_columns) {
  const DirectGradient direct(input);
  if (const at::Tensor sums = direct.to_add_to(); sums.defined()) {
    multiply_into(sums, a, b, sums);
    return {};
  }
  const std::int64_t rows = a.size(0);
  const std::int64_t columns = b.size(1);
  const at::Tensor out = empty_output(
      {rows, columns}, {by_columns ? 1 : columns, by_columns ? rows : 1}, gradient_type(input));
  multiply_into(out, a, b, {});
  return direct.offer(out);
}

at::Tensor bias_gradient(const at::Tensor& grad) {
  const bool by_kernel = !at::GradMode::is_enabled() && is_ordinary_cpu_tensor(grad);
  const at::Tensor sums =
      by_kernel ? sum_of_rows(grad) : grad.sum(0, /*keepdim=*/false, at::kFloat);
  // It may overflow, as the matmuls do.
  return grad.scalar_type() == at::kHalf ? sums.to(at::kHalf) : sums;
}

}  // namespace ampengine::detail
