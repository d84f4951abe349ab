#include "ampengine/ops/linear_cross_entropy.h"

#include <torch/csrc/autograd/custom_function.h>

#include <span>

#include "base/require.h"
#include "hooks/direct_gradient.h"
#include "ops/chunked_loss.h"
#include "ops/cpu_op.h"

namespace ampengine::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kCall = "linear_cross_entropy";

/// Holds the gradients from the forward, which made them while it had the logits, to the backward.
struct Kept : torch::CustomClassHolder {
  std::int64_t ignore_index = 0;
  c10::ScalarType compute_type = at::kFloat;
  std::array<bool, 3> wanted = {};
  at::Tensor divisor;  ///< The count for a mean; undefined for a sum.
  std::optional<std::array<at::Tensor, 3>> gradients;

  [[nodiscard]] LossAndGradients compute(const variable_list& tensors) const {
    return chunked_loss({.input = tensors[0],
                         .weight = tensors[1],
                         .bias = tensors[2],
                         .target = tensors[3],
                         .ignore_index = ignore_index,
                         .compute_type = compute_type,
                         .wanted = wanted});
  }
};

/// Hands the weight's gradient straight to its `.grad` where it can. A tied embedding then finds it
/// there, and adds only the rows that it looked up.
at::Tensor weight_gradient(const at::Tensor& unscaled, const at::Tensor& factor,
                           c10::ScalarType type) {
  const DirectGradient direct(1);
  const at::Tensor sums = direct.to_add_to();
  if (!sums.defined()) return direct.offer(unscaled.mul_(factor).to(type));
  sums.add_(unscaled, factor.item());
  return {};
}

struct LossFunction : torch::autograd::Function<LossFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const at::Tensor& target, const c10::intrusive_ptr<Kept>& kept) {
    const variable_list tensors = {input, weight, bias.value_or(at::Tensor()), target};
    context->save_for_backward(tensors);
    context->saved_data["kept"] = c10::IValue::make_capsule(kept);
    LossAndGradients result = kept->compute(tensors);
    kept->gradients = std::move(result.gradients);
    return kept->divisor.defined() ? result.loss_sum / kept->divisor : result.loss_sum;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    require<std::logic_error>(!at::GradMode::is_enabled(), kCall,
                              ": it cannot be differentiated twice; with create_graph, use "
                              "torch::linear and cross_entropy");
    const variable_list tensors = context->get_saved_variables();
    const auto capsule = context->saved_data["kept"].toCapsule();
    auto& kept = dynamic_cast<Kept&>(*capsule);
    // They are scaled in place and given away, so a second backward works them out again.
    auto ready = std::exchange(kept.gradients, std::nullopt);
    const auto gradients = ready ? std::move(*ready) : kept.compute(tensors).gradients;

    at::Tensor factor = grads[0] / kLogitGradientScale;
    if (kept.divisor.defined()) factor = factor / kept.divisor.clamp_min(1);
    variable_list result(5);
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) continue;
      result[i] = i == 1 ? weight_gradient(gradients[i], factor, tensors[i].scalar_type())
                         : gradients[i].mul_(factor).to(tensors[i].scalar_type());
    }
    return result;
  }
};

void check_shapes(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                  const at::Tensor& bias) {
  require(input.defined() && weight.defined() && target.defined(), kCall,
          ": input, weight or target is an undefined tensor");
  require(weight.dim() == 2 && weight.size(0) > 0 && input.dim() >= 1 &&
              input.size(-1) == weight.size(1),
          kCall, ": input is ", input.sizes(), " and weight ", weight.sizes(),
          "; they must be [..., width] and [vocabulary, width]");
  const at::IntArrayRef tokens = input.sizes().slice(0, input.dim() - 1);
  require(target.scalar_type() == at::kLong && target.sizes() == tokens, kCall, ": target is ",
          target.scalar_type(), " ", target.sizes(), "; it must be Long ", tokens);
  if (bias.defined()) {
    require(bias.dim() == 1 && bias.size(0) == weight.size(0), kCall, ": bias is ", bias.sizes(),
            "; it must be [", weight.size(0), "]");
  }
  for (const at::Tensor& other : {weight, target, bias}) {
    if (!other.defined()) continue;
    require(other.device() == input.device(), kCall, ": input is on ", input.device(),
            " and another tensor on ", other.device(), "; all must be on one device");
  }
}

/// On a GPU this would wait, so there the kernels' own assertion reports it, as in LibTorch.
void check_targets(const at::Tensor& target, std::int64_t vocab_size, std::int64_t ignore_index) {
  if (!target.is_cpu()) return;
  for (const std::int64_t token :
       std::span(target.const_data_ptr<std::int64_t>(), target.numel())) {
    require((token >= 0 && token < vocab_size) || token == ignore_index, kCall, ": a target is ",
            token, "; it must be from 0 to ", vocab_size - 1, ", or ignore_index");
  }
}

}  // namespace

at::Tensor LinearCrossEntropy::operator()(const at::Tensor& input, const at::Tensor& weight,
                                          const at::Tensor& target,
                                          const LinearCrossEntropyOptions& options) const {
  const at::Tensor& bias = options.bias;
  check_shapes(input, weight, target, bias);
  const auto kept = c10::make_intrusive<Kept>();
  kept->ignore_index = options.ignore_index;
  kept->compute_type = type_under_autocast(input);
  const std::array tensors = {input, weight, bias};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    require(kernel_dtype(tensors[i].scalar_type()).has_value(), kCall, ": a tensor has type ",
            tensors[i].scalar_type(), "; fp32, fp16, bf16 and fp64 are supported");
    require(type_under_autocast(tensors[i]) == kept->compute_type, kCall, ": input is ",
            input.scalar_type(), " and weight or bias ", tensors[i].scalar_type(),
            "; outside autocast they must have one type");
    kept->wanted[i] = at::GradMode::is_enabled() && tensors[i].requires_grad();
  }
  const at::Tensor targets = dense(target.flatten());
  check_targets(targets, weight.size(0), options.ignore_index);
  if (options.reduction == Reduction::kMean) kept->divisor = targets.ne(options.ignore_index).sum();

  return LossFunction::apply(input.reshape({targets.numel(), input.size(-1)}), weight,
                             if_defined(bias), targets, kept);
}

}  // namespace ampengine::detail
