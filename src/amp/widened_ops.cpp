// Gives the matrix multiplications and convolutions of an `Autocast` scope the fastest kernel:
// ours, or on a CPU without a 16-bit unit, where LibTorch's 16-bit code is up to 100 times slower
// than its fp32 code, the latter. Sparse matmuls, and some convolutions, are also widened because
// LibTorch would add them up in 16 bits.
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/empty.h>

#include "hooks/dispatch.h"
#include "hooks/widening.h"
#include "runtime/gemm.h"

namespace ampengine::detail::widening {
namespace {

struct WithoutUnit : Always {
  static bool applies(const Operands& operands, const auto&... /*arguments*/) {
    return operands.narrow && operands.have_one_type() &&
           (operands.has_sparse || cpu_needs_widening(*operands.narrow));
  }
};

/// `Dimensions` is 2 for matrices, and 3 for batches of them. With `fast_cpu_matmul`, fp32 operands
/// come here too.
template <int Dimensions>
struct MatmulRule : Always {
  static bool applies(const Operands& operands, const auto&... arguments) {
    if (!operands.have_one_type()) return false;
    if (operands.has_sparse) return operands.narrow.has_value();
    return choose_gemm(operands_of(arguments...), Dimensions) != Gemm::kLibTorch;
  }

  static at::Tensor shortcut(const auto&... arguments) {
    const GemmOperands gemm = operands_of(arguments...);
    if (choose_gemm(gemm, Dimensions) != Gemm::kOwn) return {};
    at::Tensor out = at::empty(gemm.out_shape(), gemm.a.options());
    cpu_gemm(gemm, out);
    return out;
  }

  static GemmOperands operands_of(const at::Tensor& a, const at::Tensor& b) {
    return {.a = a, .b = b};
  }
  static GemmOperands operands_of(const at::Tensor& addend, const at::Tensor& a,
                                  const at::Tensor& b, const at::Scalar& beta,
                                  const at::Scalar& alpha) {
    return {.a = a, .b = b, .addend = addend, .alpha = alpha.toDouble(), .beta = beta.toDouble()};
  }
};

/// oneDNN sums in fp32. LibTorch's other kernels add each sample's or window's share in 16 bits.
struct Convolution : Always {
  static bool applies(const Operands& operands, const at::Tensor& input, const at::Tensor& weight,
                      const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                      c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
                      c10::SymIntArrayRef output_padding, const c10::SymInt& groups,
                      const auto&... /*rest*/) {
    if (!operands.narrow || !operands.have_one_type()) return false;
    if (cpu_needs_widening(*operands.narrow)) return true;
    using at::native::ConvBackend;
    const ConvBackend backend = at::native::select_conv_backend(
        input, weight, bias, stride, padding, dilation, transposed, output_padding, groups, {});
    return backend != ConvBackend::Mkldnn && backend != ConvBackend::MkldnnTranspose;
  }
};

struct ConvolutionBackward : Always {
  static bool applies(const Operands& operands, const at::Tensor& /*grad_output*/,
                      const at::Tensor& input, const at::Tensor& weight,
                      at::OptionalSymIntArrayRef /*bias_sizes*/, const auto&... settings) {
    return Convolution::applies(operands, input, weight, std::nullopt, settings...);
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BELOW_AUTOGRAD(library) {
  namespace ops = at::_ops;
  add<MatmulRule<2>, ops::mm, void, ops::mm_out>(library);
  add<MatmulRule<3>, ops::bmm, void, ops::bmm_out>(library);
  add<MatmulRule<2>, ops::addmm, ops::addmm_, ops::addmm_out>(library);
  add<MatmulRule<3>, ops::baddbmm, ops::baddbmm_, ops::baddbmm_out>(library);
  add<WithoutUnit, ops::mv>(library);
  add<WithoutUnit, ops::addmv>(library);
  add<WithoutUnit, ops::_addmm_activation>(library);
  add<Convolution, ops::convolution>(library);
  add<Convolution, ops::_convolution>(library);
  add<ConvolutionBackward, ops::convolution_backward>(library);
}

}  // namespace
}  // namespace ampengine::detail::widening
