// `bmm` through `gemm`, which rounds fp32 operands as it reads them, and can leave its sums in
// fp32.
#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/kernel_op.h"
#include "ops/stock_layers.h"
#include "runtime/gemm.h"

namespace ampengine::detail {
namespace {

at::Tensor batched_product(const Gemm& product, c10::ScalarType result_type) {
  at::Tensor result =
      empty_output({product.a.batches(), product.a.rows(), product.b.columns()}, result_type);
  gemm(product, result);
  return result;
}

struct BatchedMatmul {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& a,
                            const at::Tensor& b, c10::ScalarType dtype,
                            c10::ScalarType result_type) {
    // Each is needed for the other's gradient.
    context->save_for_backward(
        {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
    context->saved_data["dtype"] = dtype;
    return batched_product({.a = a, .b = b, .dtype = dtype}, result_type);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    const NoAutocast no_autocast;
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const c10::ScalarType dtype = context->saved_data["dtype"].toScalarType();
    const at::Tensor grad = grads[0].to_dense().resolve_neg();
    const auto gradient = [&](std::size_t input, const MatrixRef& a, const MatrixRef& b) {
      if (!context->needs_input_grad(input)) return at::Tensor();
      if (at::GradMode::is_enabled() || !is_ordinary_tensor(grad))
        return a.tensor().to(at::kFloat).bmm(b.tensor().to(at::kFloat));
      return batched_product(
          {.a = a, .b = b, .dtype = dtype, .overflows_as_fp16 = dtype == at::kHalf},
          gradient_type(input));
    };
    return {gradient(0, grad, MatrixRef(saved[1]).t()), gradient(1, MatrixRef(saved[0]).t(), grad)};
  }
};

}  // namespace

at::Tensor own_bmm(const at::Tensor& a, const at::Tensor& b, c10::ScalarType dtype,
                   c10::ScalarType result_type) {
  const NoAutocast no_autocast;
  return LikeBuiltIn<BatchedMatmul>::apply(a, b, dtype, result_type);
}

}  // namespace ampengine::detail
