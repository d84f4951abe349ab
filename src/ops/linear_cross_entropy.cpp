#include "ampengine/ops/linear_cross_entropy.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/require.h"
#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/arguments.h"
#include "ops/chunked_loss.h"
#include "ops/kernel_op.h"
#include "runtime/quantized_data.h"

namespace ampengine::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kLoss = "linear_cross_entropy";

/// Goes from the forward to the backward.
struct Kept : torch::CustomClassHolder {
  LossProblem settings;  ///< Without its tensors, which autograd saves.
  Reduction reduction = Reduction::kMean;
  at::Tensor divisor;  ///< The count, for a mean.
  /// Made by the forward while it had the logits. Without a reduction they depend on each token's
  /// own gradient, so backward works the logits out again.
  std::optional<LossAndGradients> gradients;

  [[nodiscard]] LossProblem problem(const variable_list& tensors) const {
    LossProblem whole = settings;
    whole.input = tensors[0];
    whole.weight = tensors[1];
    whole.bias = tensors[2];
    whole.target = tensors[3];
    return whole;
  }
};

/// The two halves of a gradient times `factor`, in the 16-bit `type` and in the first half's
/// memory. So the largest gradient of most models never exists in both types at once.
at::Tensor narrowed_in_place(const at::Tensor& first, const at::Tensor& later,
                             const at::Tensor& factor, c10::ScalarType type) {
  constexpr std::int64_t kPieces = 8;
  const at::Tensor whole = first.view(type)
                               .view({2 * first.size(0), first.size(1)})
                               .narrow(0, 0, first.size(0) + later.size(0));
  std::int64_t row = 0;
  // A piece is written only over itself, by way of a copy, and over those that are done.
  for (const at::Tensor& piece : first.chunk(kPieces)) {
    whole.narrow(0, row, piece.size(0)).copy_(piece.mul_(factor).to(type));
    row += piece.size(0);
  }
  whole.narrow(0, row, later.size(0)).copy_(later.mul_(factor));
  return whole.variable_data();
}

/// Hands the weight's gradient straight to its `.grad` where it can. A tied embedding then finds it
/// there, and adds only the rows that it looked up.
at::Tensor weight_gradient(const LossAndGradients& unscaled, at::Tensor factor) {
  const at::Tensor& first = unscaled.gradients[1];
  const at::Tensor& later = unscaled.later_weight_rows;
  const DirectGradient direct(1);
  if (direct.factor() != 1) factor = factor * direct.factor();
  const at::Tensor sums = direct.to_add_to();
  if (!sums.defined()) {
    const c10::ScalarType type = direct.type();
    if (!later.defined()) return direct.offer(first.mul_(factor).to(type));
    return direct.offer(type == first.scalar_type()
                            ? at::cat({first, later}).mul_(factor)
                            : narrowed_in_place(first, later, factor, type));
  }
  sums.slice(0, 0, first.size(0)).add_(first, factor.item());
  if (later.defined()) sums.slice(0, first.size(0)).add_(later, factor.item());
  return {};
}

struct LossFunction : torch::autograd::Function<LossFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const at::Tensor& target, const c10::intrusive_ptr<Kept>& kept) {
    const variable_list tensors = {input, weight, bias.value_or(at::Tensor()), target};
    context->save_for_backward(tensors);
    context->saved_data["kept"] = c10::IValue::make_capsule(kept);
    LossProblem problem = kept->problem(tensors);
    if (kept->reduction == Reduction::kNone) {
      problem.wanted = {};
      return chunked_loss(problem).losses;
    }
    const at::Tensor sum = kept->gradients.emplace(chunked_loss(problem)).losses.sum();
    return kept->divisor.defined() ? sum / kept->divisor : sum;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    require<std::logic_error>(!at::GradMode::is_enabled(), kLoss,
                              ": it cannot be differentiated twice; with create_graph, use "
                              "torch::linear and cross_entropy");
    const variable_list tensors = context->get_saved_variables();
    const auto capsule = context->saved_data["kept"].toCapsule();
    auto& kept = dynamic_cast<Kept&>(*capsule);
    LossProblem problem = kept.problem(tensors);
    at::Tensor upstream = grads[0].to_dense();
    if (kept.reduction == Reduction::kNone) {
      upstream = upstream.masked_fill(problem.target.eq(problem.ignore_index), 0);
      // The largest is taken out, so that the logits' gradients fill fp16's range as they do
      // otherwise.
      const at::Tensor largest = upstream.numel() > 0 ? upstream.abs().amax() : upstream.sum();
      problem.token_scales = dense(upstream / largest.masked_fill(largest.eq(0), 1));
      upstream = largest;
    }
    // They are scaled in place and given away, so a second backward works them out again.
    auto ready = std::exchange(kept.gradients, std::nullopt);
    const LossAndGradients unscaled = ready ? std::move(*ready) : chunked_loss(problem);
    const auto& gradients = unscaled.gradients;

    at::Tensor factor = upstream / kLogitGradientScale;
    if (kept.divisor.defined()) factor = factor / kept.divisor.clamp_min(1);
    variable_list result(5);
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) continue;
      result[i] = i == 1 ? weight_gradient(unscaled, factor)
                         : gradients[i].mul_(factor).to(tensors[i].scalar_type());
    }
    return result;
  }
};

void check_shapes(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                  const at::Tensor& bias) {
  require(input.defined() && weight.defined() && target.defined(), kLoss,
          ": input, weight or target is an undefined tensor");
  require(weight.dim() == 2 && weight.size(0) > 0 && input.dim() >= 1 &&
              input.size(-1) == weight.size(1),
          kLoss, ": input is ", input.sizes(), " and weight ", weight.sizes(),
          "; they must be [..., width] and [vocabulary, width]");
  const at::IntArrayRef tokens = input.sizes().slice(0, input.dim() - 1);
  require(target.scalar_type() == at::kLong && target.sizes() == tokens, kLoss, ": target is ",
          target.scalar_type(), " ", target.sizes(), "; it must be Long ", tokens);
  if (bias.defined()) {
    require(bias.dim() == 1 && bias.size(0) == weight.size(0), kLoss, ": bias is ", bias.sizes(),
            "; it must be [", weight.size(0), "]");
  }
  for (const at::Tensor& other : {weight, target, bias}) {
    if (!other.defined()) continue;
    require(other.device() == input.device() ||
                (other.is_same(target) && target.is_cpu() && input.is_cuda()),
            kLoss, ": input is on ", input.device(), " and another tensor on ", other.device(),
            "; all must be on one device");
  }
}

/// Checking on a GPU would synchronise, so there a device-side assert reports it, as in LibTorch.
void check_targets(const at::Tensor& target, std::int64_t vocab_size, std::int64_t ignore_index) {
  if (target.is_cuda()) {
    const at::Tensor valid = (target.ge(0) & target.lt(vocab_size)) | target.eq(ignore_index);
    return at::_assert_async(valid.all(), "linear_cross_entropy: a target is out of range");
  }
  if (!target.is_cpu()) return;  // LibTorch's `gather` checks them there
  for (const std::int64_t token :
       std::span(target.const_data_ptr<std::int64_t>(), target.numel())) {
    require((token >= 0 && token < vocab_size) || token == ignore_index, kLoss, ": a target is ",
            token, "; it must be from 0 to ", vocab_size - 1, ", or ignore_index");
  }
}

/// The same loss from LibTorch's operators, which keep all the logits.
at::Tensor plain_loss(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                      const LinearCrossEntropyOptions& options) {
  const at::Tensor logits = at::linear(at::atleast_2d(input).flatten(0, -2), weight, options.bias);
  const at::Tensor loss = at::cross_entropy_loss(
      logits.to(moment_type(logits.scalar_type())), target.flatten().to(input.device()), {},
      options.reduction == Reduction::kMean  ? at::Reduction::Mean
      : options.reduction == Reduction::kSum ? at::Reduction::Sum
                                             : at::Reduction::None,
      options.ignore_index, options.label_smoothing);
  return options.reduction == Reduction::kNone ? loss.view_as(target) : loss;
}

/// From the CPU, through a pinned copy of its own, so that the host does not wait.
at::Tensor sent_to(c10::Device device, const at::Tensor& tensor) {
  return tensor.device() == device ? tensor
                                   : tensor.clone().pin_memory().to(device, /*non_blocking=*/true);
}

/// The places of the tokens that count, if some do not and the host can tell without a wait.
at::Tensor places_that_count(const at::Tensor& targets, std::int64_t ignore_index) {
  if (!targets.is_cpu()) return {};
  const std::span values(targets.const_data_ptr<std::int64_t>(), targets.numel());
  if (std::ranges::find(values, ignore_index) == values.end()) return {};
  return targets.ne(ignore_index).nonzero().flatten();
}

/// `stored` is the weight, or the quantized data for which that only stands in.
at::Tensor loss_of(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& stored,
                   const at::Tensor& target, const LinearCrossEntropyOptions& options) {
  const at::Tensor& bias = options.bias;
  check_shapes(input, weight, target, bias);
  const auto kept = c10::make_intrusive<Kept>();
  require(options.label_smoothing >= 0 && options.label_smoothing <= 1, kLoss,
          ": label_smoothing is ", options.label_smoothing, "; it must be from 0 to 1");
  kept->settings = {.ignore_index = options.ignore_index,
                    .smoothing = options.label_smoothing,
                    .compute_type = type_under_autocast(input),
                    .int8 = multiplies_in_int8()};
  kept->reduction = options.reduction;
  const std::array tensors = {input, weight, bias};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    require(kernel_dtype(tensors[i].scalar_type()).has_value(), kLoss, ": a tensor has type ",
            tensors[i].scalar_type(), "; fp32, fp16, bf16 and fp64 are supported");
    require(type_under_autocast(tensors[i]) == kept->settings.compute_type, kLoss, ": input is ",
            input.scalar_type(), " and weight or bias ", tensors[i].scalar_type(),
            "; outside autocast they must have one type");
    kept->settings.wanted[i] = at::GradMode::is_enabled() && tensors[i].requires_grad();
  }
  if (std::ranges::any_of(tensors, needs_stock_operators))
    return plain_loss(
        input,
        is_quantized(stored) ? dequantized(stored, weight.size(1), weight.scalar_type()) : weight,
        target, options);
  const c10::Device device = input.device();
  require<std::logic_error>(
      target.device() == device || !is_capturing(device), kLoss,
      ": a CUDA graph would keep these CPU targets for good; put them on the GPU");
  const NoAutocast no_autocast;
  at::Tensor targets = dense(target.flatten());
  check_targets(targets, weight.size(0), options.ignore_index);
  at::Tensor rows = input.reshape({targets.numel(), input.size(-1)});
  at::Tensor places = places_that_count(targets, options.ignore_index);
  if (places.defined()) {
    targets = targets.index_select(0, places);
    places = sent_to(device, places);
    rows = rows.index_select(0, places);
  }
  targets = sent_to(device, targets);
  if (options.reduction == Reduction::kMean) kept->divisor = targets.ne(options.ignore_index).sum();

  at::Tensor loss = LossFunction::apply(rows, stored, if_defined(bias), targets, kept);
  if (options.reduction != Reduction::kNone) return loss;
  if (places.defined()) loss = loss.new_zeros({target.numel()}).index_copy(0, places, loss);
  return loss.view(target.sizes());
}

}  // namespace

at::Tensor LinearCrossEntropy::operator()(const at::Tensor& input, const at::Tensor& weight,
                                          const at::Tensor& target,
                                          const LinearCrossEntropyOptions& options) const {
  return loss_of(input, weight, weight, target, options);
}

at::Tensor LinearCrossEntropy::operator()(const at::Tensor& input, const QuantizedWeight& weight,
                                          const at::Tensor& target,
                                          const LinearCrossEntropyOptions& options) const {
  const at::Tensor& data = checked_data(kLoss, weight);
  return loss_of(input, stand_in_for(weight, input), data, target, options);
}

}  // namespace ampengine::detail
