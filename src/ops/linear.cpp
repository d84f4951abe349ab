#include "ops/linear.h"

#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/casts.h"
#include "ops/kernel_op.h"
#include "ops/stock_layers.h"
#include "runtime/quantized_data.h"

namespace ampengine::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The layer's inputs, in the order of its autograd function, and what else forward saves. It saves
/// operands in 16 bits, and never the bias.
enum Saved : std::uint8_t { kInput, kWeight, kBias, kLoraA, kLoraB, kLowRank, kSaved };

/// What backward must know besides those.
struct LinearSettings {
  static void save(const LinearCall& call, AutogradContext* context) {
    context->saved_data["dtype"] = call.dtype;
    context->saved_data["int8"] = call.int8;
    context->saved_data["transposed"] = call.weight_is_transposed;
    context->saved_data["column_major"] = call.weight.stride(0) == 1 && call.weight.stride(1) != 1;
    context->saved_data["inputs"] = call.input.size(-1);
    context->saved_data["has_bias"] = call.bias.defined();
    context->saved_data["lora_scale"] = call.lora_scale;
  }
  explicit LinearSettings(AutogradContext* context)
      : dtype(context->saved_data["dtype"].toScalarType()),
        int8(context->saved_data["int8"].toBool()),
        weight_is_transposed(context->saved_data["transposed"].toBool()),
        weight_is_column_major(context->saved_data["column_major"].toBool()),
        inputs(context->saved_data["inputs"].toInt()),
        has_bias(context->saved_data["has_bias"].toBool()),
        lora_scale(context->saved_data["lora_scale"].toDouble()) {}

  c10::ScalarType dtype;
  bool int8;
  bool weight_is_transposed;
  bool weight_is_column_major;  ///< As the caller passed it. Its gradient gets the same order.
  std::int64_t inputs;
  bool has_bias;
  double lora_scale;
};

/// Runs the layer. Unless `saved` is null, it gets what backward will need. With GELU, the result
/// is then GELU's input, and GELU's output goes to `activated`.
at::Tensor linear_forward(const LinearCall& call, variable_list* saved, at::Tensor& activated) {
  const bool has_lora = call.lora_a.defined();
  // An operand that backward needs is cast while the matmul reads it; any other is never cast.
  const auto operand = [&](const at::Tensor& tensor, Saved place, bool is_needed) {
    if (is_quantized(tensor)) {
      if (saved != nullptr) (*saved)[place] = tensor;
      return MatrixRef::of_weight(tensor, call.input.size(-1));
    }
    if (saved == nullptr || !is_needed) return MatrixRef::rows_of(tensor);
    // In `linear(w, w)`, the weight must not find the input's cast while that is still empty.
    const bool is_twice = place == kInput && tensor.is_alias_of(call.weight);
    const PendingCast pending =
        is_twice ? PendingCast{cast_operand(tensor, call.dtype)} : plan_cast(tensor, call.dtype);
    (*saved)[place] = pending.cast;
    return pending.source.defined() ? MatrixRef::rows_of(tensor).keeping_cast_in(pending.cast)
                                    : MatrixRef::rows_of(pending.cast);
  };
  // Each is needed for the other's gradient.
  const MatrixRef x = operand(call.input.dim() == 2 ? call.input : dense(call.input), kInput,
                              call.weight.requires_grad() || has_lora);
  const MatrixRef weight = operand(call.weight, kWeight, call.input.requires_grad());
  const at::Tensor bias = call.bias.defined() ? cast_operand(call.bias, call.dtype) : call.bias;
  const LinearProducts layer{.weight = call.weight_is_transposed ? weight.t() : weight,
                             .dtype = call.dtype,
                             .int8 = call.int8};

  at::DimVector shape(call.input.sizes());
  shape.back() = layer.weight.rows();
  at::Tensor output = empty_beside(call.input, shape, call.dtype);
  Gemm product = layer.forward(x, bias);
  if (has_lora) {
    // The adapter's second product only makes the layer's K a little longer.
    const at::Tensor low_rank = empty_beside(output, {x.rows(), call.lora_a.size(0)}, call.dtype);
    Gemm down = LinearProducts{operand(call.lora_a, kLoraA, true), call.dtype}.forward(x);
    down.alpha = call.lora_scale;
    gemm(down, low_rank);
    if (saved != nullptr) {
      product.a = MatrixRef::rows_of((*saved)[kInput]);  // its cast is written now
      (*saved)[kLowRank] = low_rank;
    }
    product.a2 = low_rank;
    product.b2 = operand(call.lora_b, kLoraB, true).t();
  }
  product.gelu = call.gelu;
  if (call.gelu && saved != nullptr) {
    activated = empty_beside(output, shape, call.dtype);
    product.before_gelu = MatrixRef::rows_of(output);
  }
  gemm(product, MatrixRef::rows_of(activated.defined() ? activated : output));
  return output;
}

class LinearBackward {
 public:
  explicit LinearBackward(AutogradContext* context)
      : context_(context),
        saved_(context->get_saved_variables()),
        has_lora_(saved_[kLowRank].defined()),
        settings_(context) {}

  variable_list run(const at::Tensor& grad_output) {
    at::Tensor grad = grad_output.to_dense().resolve_neg();
    const bool with_history = at::GradMode::is_enabled() || !is_ordinary_tensor(grad);
    at::DimVector input_shape(grad.sizes());
    grad = grad.dim() == 2 ? grad : grad.reshape({-1, grad.size(-1)});
    input_shape.back() = settings_.inputs;
    with_history ? by_operators(grad, input_shape) : by_gemm(grad, input_shape);
    if (wants(kBias)) result_[kBias] = bias_gradient(grad, with_history);
    return std::move(result_);
  }

 private:
  /// An input's number in autograd's node, which does not count an absent bias.
  [[nodiscard]] std::size_t edge(Saved input) const {
    return input > kBias && !settings_.has_bias ? input - 1 : input;
  }
  [[nodiscard]] bool wants(Saved input) const {
    const bool exists = input == kBias ? settings_.has_bias : input < kBias || has_lora_;
    return exists && context_->needs_input_grad(edge(input));
  }
  [[nodiscard]] LinearProducts products(Saved weight) const {
    const MatrixRef matrix = MatrixRef::of_weight(saved_[weight], settings_.inputs);
    return {weight == kWeight && settings_.weight_is_transposed ? matrix.t() : matrix,
            settings_.dtype, settings_.int8 && weight == kWeight};
  }

  void by_gemm(const at::Tensor& grad, at::IntArrayRef input_shape) {
    const MatrixRef x = MatrixRef::rows_of(saved_[kInput]);
    at::Tensor grad_low_rank;
    if (has_lora_) {
      grad_low_rank = empty_beside(grad, saved_[kLowRank].sizes(), settings_.dtype);
      Gemm product = products(kLoraB).input_gradient(grad);
      product.alpha = settings_.lora_scale;
      product.overflows_as_fp16 = false;  // rounding the result does that, after alpha
      gemm(product, grad_low_rank);
    }
    if (wants(kInput)) {
      Gemm product = products(kWeight).input_gradient(grad);
      product.a2 = grad_low_rank;
      product.b2 = saved_[kLoraA];
      result_[kInput] = empty_beside(grad, input_shape, gradient_type(kInput));
      gemm(product, MatrixRef::rows_of(result_[kInput]));
    }
    if (wants(kWeight)) weight_gradient(kWeight, grad, x);
    if (wants(kLoraA)) weight_gradient(kLoraA, grad_low_rank, x);
    if (wants(kLoraB)) weight_gradient(kLoraB, grad, saved_[kLowRank]);
  }

  void weight_gradient(Saved weight, const MatrixRef& grad_y, const MatrixRef& x) {
    result_[weight] = deliver_weight_gradient(
        edge(weight), products(weight).weight_gradient(grad_y, x),
        {.is_transposed = weight == kWeight && settings_.weight_is_transposed,
         .is_column_major = weight == kWeight && settings_.weight_is_column_major});
  }

  [[nodiscard]] at::Tensor bias_gradient(const at::Tensor& grad, bool with_history) const {
    const at::Tensor sums = with_history || !grad.is_cpu()
                                ? grad.sum(0, /*keepdim=*/false, at::kFloat)
                                : sum_of_rows(grad);
    return as_product_gradient(sums, settings_.dtype);
  }

  // The rest gives the same gradients through LibTorch's operators, for `create_graph`.

  [[nodiscard]] at::Tensor operand(Saved input) const {
    if (is_quantized(saved_[input]))
      return dequantized(saved_[input], settings_.inputs, settings_.dtype);
    const at::Tensor tensor = with_history_of(edge(input), saved_[input]);
    return input == kWeight && settings_.weight_is_transposed ? tensor.t() : tensor;
  }
  [[nodiscard]] at::Tensor input_rows() const {
    return operand(kInput).reshape({-1, saved_[kInput].size(-1)});
  }
  [[nodiscard]] at::Tensor low_rank() const {
    return input_rows().mm(operand(kLoraA).t()) * settings_.lora_scale;
  }

  void by_operators(const at::Tensor& grad, at::IntArrayRef input_shape) {
    const at::Tensor grad_low_rank =
        has_lora_ ? grad.mm(operand(kLoraB)) * settings_.lora_scale : at::Tensor();
    if (wants(kInput)) {
      const at::Tensor rows =
          has_lora_ ? at::addmm(grad_low_rank.mm(operand(kLoraA)), grad, operand(kWeight))
                    : grad.mm(operand(kWeight));
      result_[kInput] = rows.view(input_shape);
    }
    if (wants(kWeight)) {
      result_[kWeight] =
          settings_.weight_is_transposed ? input_rows().t().mm(grad) : grad.t().mm(input_rows());
    }
    if (wants(kLoraA)) result_[kLoraA] = grad_low_rank.t().mm(input_rows());
    if (wants(kLoraB)) result_[kLoraB] = grad.t().mm(low_rank());
  }

  AutogradContext* context_;
  variable_list saved_;
  bool has_lora_;
  LinearSettings settings_;
  variable_list result_ = variable_list(kLowRank);
};

struct LinearFunction {
  /// The tensors come twice: autograd finds its inputs among the arguments.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*input*/,
                            const at::Tensor& /*weight*/, const std::optional<at::Tensor>& /*bias*/,
                            const std::optional<at::Tensor>& /*lora_a*/,
                            const std::optional<at::Tensor>& /*lora_b*/, const LinearCall& call,
                            at::Tensor* activated) {
    variable_list saved(kSaved);
    at::Tensor output = linear_forward(call, &saved, *activated);
    context->save_for_backward(std::move(saved));
    LinearSettings::save(call, context);
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    return LinearBackward(context).run(grads[0]);
  }
};

}  // namespace

at::Tensor deliver_weight_gradient(std::size_t input, Gemm product, WeightOrder order) {
  const auto upright = [&](const MatrixRef& matrix) {
    return order.is_transposed ? matrix.t() : matrix;
  };
  const DirectGradient direct(input);
  product.alpha = direct.factor();
  if (const at::Tensor sums = direct.to_add_to(&product.beta); sums.defined()) {
    product.addend = upright(sums);
    gemm(product, upright(sums));
    return {};
  }
  std::array sizes = {product.a.rows(), product.b.columns()};
  if (order.is_transposed != order.is_column_major) std::swap(sizes[0], sizes[1]);
  at::Tensor out = empty_beside(product.b.base(), sizes, direct.type());
  if (order.is_column_major) out = out.t();
  gemm(product, upright(out));
  return direct.offer(out);
}

at::Tensor own_linear(const LinearCall& call) {
  const NoAutocast no_autocast;
  at::Tensor activated;
  if (!needs_history(call.input, call.weight, call.bias, call.lora_a, call.lora_b)) {
    note_reads(call.input, call.weight, call.bias, call.lora_a, call.lora_b);
    return linear_forward(call, nullptr, activated);
  }
  const at::Tensor output = LikeBuiltIn<LinearFunction>::apply(
      call.input, call.weight, if_defined(call.bias), if_defined(call.lora_a),
      if_defined(call.lora_b), call, &activated);
  return call.gelu ? record_gelu_tanh(output, activated) : output;
}

}  // namespace ampengine::detail
