// The CPU operators that an `Autocast` scope runs in fp32 or on our kernel. First the matmuls and
// convolutions, for speed: without a 16-bit unit, LibTorch's 16-bit code is up to 100 times slower
// than its fp32 code. It would also add up sparse matmuls, and some convolutions, in 16 bits.
#include <ATen/ExpandUtils.h>
#include <ATen/native/ConvUtils.h>

#include <algorithm>

#include "hooks/backward_graph.h"
#include "hooks/dispatch.h"
#include "hooks/widening.h"
#include "ops/kernel_op.h"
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
    if (operands.has_sparse || !fits_gemm(arguments...)) return operands.narrow.has_value();
    return kernel_for(product_of(arguments...)) != GemmKernel::kLibTorch;
  }

  static at::Tensor shortcut(const auto&... arguments) {
    if (!fits_gemm(arguments...)) return {};
    const Gemm product = product_of(arguments...);
    if (!is_own(kernel_for(product))) return {};
    at::Tensor out = empty_output(out_shape(product.a.base(), product.b.base()), product.dtype);
    gemm(product, out);
    return out;
  }

 private:
  static GemmKernel kernel_for(const Gemm& product) {
    return choose_kernel(at::kCPU, product.dtype, product.dtype,
                         {product.a.rows(), product.b.columns(), product.a.columns()});
  }
  static at::DimVector out_shape(const at::Tensor& a, const at::Tensor& b) {
    at::DimVector shape(a.sizes());
    shape.back() = b.size(-1);
    return shape;
  }

  // These two come in the form of `mm` and in that of `addmm`.
  static bool fits_gemm(const at::Tensor& a, const at::Tensor& b) {
    return a.dim() == Dimensions && b.dim() == Dimensions && a.size(-1) == b.size(-2) &&
           (Dimensions == 2 || a.size(0) == b.size(0)) && is_readable(a) && is_readable(b);
  }
  static bool fits_gemm(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                        const at::Scalar& /*beta*/, const at::Scalar& alpha) {
    // With an alpha of 0, BLAS does not read a and b, and so ignores their NaNs.
    return fits_gemm(a, b) && alpha.toDouble() != 0 && is_readable(addend) &&
           at::is_expandable_to(addend.sizes(), out_shape(a, b));
  }
  static Gemm product_of(const at::Tensor& a, const at::Tensor& b) {
    return {.a = a, .b = b, .dtype = a.scalar_type()};
  }
  static Gemm product_of(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                         const at::Scalar& beta, const at::Scalar& alpha) {
    return {.a = a,
            .b = b,
            .dtype = a.scalar_type(),
            .addend = addend,
            .alpha = alpha.toDouble(),
            .beta = beta.toDouble()};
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

struct OfOneType : Always {
  static bool applies(const Operands& operands, const auto&... /*arguments*/) {
    return operands.narrow && operands.have_one_type();
  }
};

// The CPU operators whose backward LibTorch adds up in the gradient's own type. In bf16 a sum of
// ones stops growing at 256, and in fp16 at 2,048, so these run in fp32 on every processor.
// tests/amp/long_sums_test.cpp also goes through the operators that need no help.

/// Only in backward: models also call these scatters, often in place on a few rows of many.
struct InBackward : Always {
  static bool applies(const Operands& operands, const auto&... /*arguments*/) {
    return operands.narrow && !operands.has_fp32 && !operands.has_sparse && in_backward_formula();
  }
};

/// `index_put` and `put`, which sum only if asked to.
struct IfAccumulating : Always {
  static bool applies(const Operands& operands, const at::Tensor& /*self*/, const auto& /*indices*/,
                      const at::Tensor& /*values*/, bool accumulate, const auto&... /*rest*/) {
    return accumulate && InBackward::applies(operands);
  }
};

/// Most pooling puts each input into only a few windows, and so needs no fp32 copies.
struct IfWindowsOverlap : Always {
  static bool applies(const Operands& operands, const at::Tensor& /*grad_output*/,
                      const at::Tensor& /*input*/, at::IntArrayRef kernel, at::IntArrayRef stride,
                      const auto&... /*rest*/) {
    if (!operands.narrow || kernel.empty() || stride.empty()) return false;
    const auto windows = [](std::int64_t size, std::int64_t step) {
      return step > 0 ? (size + step - 1) / step : 0;
    };
    return windows(kernel.front(), stride.front()) * windows(kernel.back(), stride.back()) >
           kShortSum;
  }
};

/// Dilated windows can overlap at any stride.
struct MaxPoolBackward : Always {
  static bool applies(const Operands& operands, const at::Tensor& grad_output,
                      const at::Tensor& input, at::IntArrayRef kernel, at::IntArrayRef stride,
                      at::IntArrayRef /*padding*/, at::IntArrayRef dilation,
                      const auto&... /*rest*/) {
    const bool dilated = std::ranges::any_of(dilation, [](std::int64_t gap) { return gap > 1; });
    return dilated ? operands.narrow.has_value()
                   : IfWindowsOverlap::applies(operands, grad_output, input, kernel, stride);
  }
};

/// Adaptive pooling uses an input many times only if it enlarges the image.
struct IfEnlarging : Always {
  static bool applies(const Operands& operands, const at::Tensor& grad_output,
                      const at::Tensor& input, const auto&... /*rest*/) {
    return operands.narrow && grad_output.dim() >= 2 && input.dim() >= 2 &&
           (grad_output.size(-1) > input.size(-1) || grad_output.size(-2) > input.size(-2));
  }
};

/// Weights in fp32 get their gradients in fp32.
struct LayerNormBackward : Always {
  static void round(auto& result, c10::ScalarType type, const Operands& operands) {
    operands.has_fp32 ? narrow(std::get<0>(result), type) : narrow(result, type);
  }
};

/// The second result, the log-sum-exp, is fp32 for every input type.
struct FlashAttention : Always {
  static void round(auto& result, c10::ScalarType type, const Operands& /*operands*/) {
    narrow(std::get<0>(result), type);
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BELOW_AUTOGRAD(library) {
  namespace ops = at::_ops;
  add<Always, ops::embedding_dense_backward>(library);
  add<Always, ops::_embedding_bag_dense_backward>(library);
  add<IfAccumulating, ops::_index_put_impl, ops::_index_put_impl_>(library);
  add<IfAccumulating, ops::put, ops::put_>(library);
  add<InBackward, ops::index_add, ops::index_add_>(library);
  add<Always, ops::unfold_backward>(library);
  add<Always, ops::col2im>(library);
  add<IfWindowsOverlap, ops::avg_pool2d_backward>(library);
  add<MaxPoolBackward, ops::max_pool2d_with_indices_backward>(library);
  add<IfEnlarging, ops::_adaptive_avg_pool2d_backward>(library);
  add<IfEnlarging, ops::adaptive_max_pool2d_backward>(library);
  add<LayerNormBackward, ops::native_layer_norm_backward>(library);
  add<OfOneType, ops::addbmm, ops::addbmm_, ops::addbmm_out>(library);
  add<OfOneType, ops::_trilinear>(library);
  // These backward kernels read what their forward left, so both must have one type.
  add<FlashAttention, ops::_scaled_dot_product_flash_attention_for_cpu>(library);
  add<Always, ops::_scaled_dot_product_flash_attention_for_cpu_backward>(library);
  add<Always, ops::mkldnn_rnn_layer>(library);
  add<Always, ops::mkldnn_rnn_layer_backward>(library);
}

}  // namespace
}  // namespace ampengine::detail::widening
