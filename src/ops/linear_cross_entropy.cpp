#include "ampengine/ops/linear_cross_entropy.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#include "base/require.h"
#include "hooks/direct_gradient.h"
#include "hooks/dispatch.h"
#include "ops/cpu_op.h"
#include "runtime/devices.h"
#include "runtime/gemm.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

/// The gradient of a logit is at most 1, and that of a rare token far below fp16's range. The loss
/// scale is not known in the forward, so gradients are made times this, the most that fp16 holds.
inline constexpr double kLogitGradientScale = 32768;

struct LossProblem {
  at::Tensor input;   ///< [tokens, width]
  at::Tensor weight;  ///< [vocabulary, width]
  at::Tensor bias;    ///< May be undefined.
  at::Tensor target;  ///< [tokens], contiguous
  std::int64_t ignore_index;
  c10::ScalarType compute_type;
  std::array<bool, 3> wanted;  ///< Gradients for input, weight and bias.
};

/// All in fp32, or fp64.
struct LossAndGradients {
  at::Tensor loss_sum;
  /// Those wanted, of `loss_sum` times `kLogitGradientScale`.
  std::array<at::Tensor, 3> gradients;
};

/// GPUs multiply 16-bit matrices several times faster when their sides are multiples of this.
constexpr std::int64_t kVocabularyMultiple = 64;

/// An eighth of the tokens, within limits: each chunk costs a pass over the weight's gradient.
std::int64_t chunk_tokens(std::int64_t tokens) {
  const std::int64_t most = std::clamp<std::int64_t>((tokens + 7) / 8, 512, 2048);
  const std::int64_t chunks = std::max<std::int64_t>(1, (tokens + most - 1) / most);
  return ((tokens + chunks - 1) / chunks + 7) / 8 * 8;
}

/// out = a b + addend. `out` has the operands' type or is fp32, and may be the addend.
void multiply(at::Tensor out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& addend,
              bool with_kernels) {
  const c10::ScalarType type = a.scalar_type();
  const bool wider = out.scalar_type() != type;
  const GemmOperands operands{.a = a, .b = b, .addend = addend};
  // On the CPU only our kernel gives fp16 operands an fp32 result without widened copies.
  if (with_kernels && (choose_gemm(operands) == Gemm::kOwn ||
                       (wider && type == at::kHalf && operands.fit_kernel(2)))) {
    cpu_gemm(operands, out);
  } else if (!wider) {
    addend.defined() ? at::addmm_out(out, addend, a, b) : at::mm_out(out, a, b);
  } else {
    // A scaled sum would overflow fp16. bf16 has the range, and is rounded once a chunk.
    const bool has_wide_gemm = a.is_cuda() && !at::globalContext().allowFP16AccumulationCuBLAS();
    const at::Tensor gemm = type == at::kBFloat16 ? at::mm(a, b)
                            : has_wide_gemm       ? at::mm(a, b, at::kFloat)
                                                  : at::mm(a.to(at::kFloat), b.to(at::kFloat));
    addend.defined() ? at::add_out(out, addend, gemm) : out.copy_(gemm);
  }
}

/// A chunk of logits. Unless `scale` is 0, they are overwritten with their gradients times it.
struct Rows {
  at::Tensor logits;
  at::Tensor target;
  at::Tensor losses;
  std::int64_t ignore_index;
  double scale;
};

void softmax_by_kernel(const Rows& rows) {
  const auto dtype = dtype_of(rows.logits);
  const std::int64_t vocab_size = rows.logits.size(1);
  const std::int64_t row_bytes = vocab_size * rows.logits.element_size();
  auto* logits = static_cast<std::byte*>(rows.logits.mutable_data_ptr());
  auto* losses = rows.losses.mutable_data_ptr<float>();
  const auto* targets = rows.target.const_data_ptr<std::int64_t>();
  const auto& set = cpu_instruction_set();
  const auto some_rows = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      std::byte* row = logits + i * row_bytes;
      if (targets[i] == rows.ignore_index) {
        std::fill_n(row, row_bytes, std::byte{0});
        losses[i] = 0;
      } else {
        losses[i] =
            set.cross_entropy(dtype, row, vocab_size, targets[i], static_cast<float>(rows.scale));
      }
    }
  };
  kernels::cpu::share_out(libtorch_threads(), rows.logits.size(0),
                          1 + kernels::kChunkSize / vocab_size, some_rows);
}

/// `softmax_by_kernel` in ATen operators. Columns from `vocab_size` on are padding.
void softmax_of_slice(Rows rows, std::int64_t vocab_size) {
  rows.logits.slice(1, vocab_size).fill_(-HUGE_VAL);
  const at::Tensor ignored = rows.target.eq(rows.ignore_index).unsqueeze(1);
  const at::Tensor target = rows.target.unsqueeze(1).masked_fill(ignored, 0);
  const at::Tensor log_chances = at::log_softmax(rows.logits, 1, rows.losses.scalar_type());
  const at::Tensor picked = log_chances.slice(1, 0, vocab_size).gather(1, target);
  rows.losses.copy_(picked.neg().masked_fill_(ignored, 0).squeeze(1));
  if (rows.scale == 0) return;
  const at::Tensor scales = at::full_like(picked, rows.scale).masked_fill_(ignored, 0);
  at::mul_out(rows.logits, log_chances.exp_().scatter_(1, target, picked.expm1()), scales);
}

/// In slices, as it takes up to two fp32 copies of what it works on.
void softmax_by_aten(const Rows& rows, std::int64_t vocab_size) {
  const std::int64_t step = std::max<std::int64_t>(128, (rows.logits.size(0) + 3) / 4);
  for (std::int64_t first = 0; first < rows.logits.size(0); first += step) {
    Rows slice = rows;
    for (at::Tensor* tensor : {&slice.logits, &slice.target, &slice.losses})
      *tensor = tensor->slice(0, first, first + step);
    softmax_of_slice(std::move(slice), vocab_size);
  }
}

/// In `type`, with rows of zeros up to `rows`.
at::Tensor padded(const at::Tensor& tensor, std::int64_t rows, c10::ScalarType type) {
  if (!tensor.defined()) return tensor;
  if (rows == tensor.size(0)) return tensor.to(type);
  at::DimVector shape(tensor.sizes());
  shape[0] = rows;
  at::Tensor result = at::empty(shape, tensor.options().dtype(type));
  result.slice(0, 0, tensor.size(0)).copy_(tensor);
  result.slice(0, tensor.size(0)).zero_();
  return result;
}

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kCall = "linear_cross_entropy";

LossAndGradients chunked_loss(const LossProblem& problem) {
  const NoAutocast no_autocast;
  const c10::ScalarType type = problem.compute_type;
  const bool with_kernels = is_ordinary_cpu_tensor(problem.input);
  const std::int64_t tokens = problem.input.size(0);
  const std::int64_t vocab_size = problem.weight.size(0);
  const bool pads = !with_kernels && c10::isReducedFloatingType(type);
  const std::int64_t columns =
      pads ? (vocab_size + kVocabularyMultiple - 1) / kVocabularyMultiple * kVocabularyMultiple
           : vocab_size;
  const auto cast = [&](const at::Tensor& tensor) {
    return with_kernels && is_ordinary_cpu_tensor(tensor) ? cast_operand(tensor, type)
                                                          : tensor.to(type);
  };
  const at::Tensor weight = pads ? padded(problem.weight, columns, type) : cast(problem.weight);
  const at::Tensor bias = padded(problem.bias, columns, type);

  const at::TensorOptions wide = weight.options().dtype(moment_type(type));
  const auto empty = [&](at::IntArrayRef sizes, const at::TensorOptions& options) {
    return with_kernels ? empty_output(sizes, options.dtype().toScalarType())
                        : at::empty(sizes, options);
  };
  const auto [wants_input, wants_weight, wants_bias] = problem.wanted;
  at::Tensor grad_input = wants_input ? empty(problem.input.sizes(), wide) : at::Tensor();
  at::Tensor grad_weight = wants_weight ? empty(weight.sizes(), wide) : at::Tensor();
  at::Tensor grad_bias = wants_bias ? at::zeros({columns}, wide) : at::Tensor();
  if (wants_weight && tokens == 0) grad_weight.zero_();

  const std::int64_t step = chunk_tokens(tokens);
  const at::Tensor all_logits = empty({std::min(step, tokens), columns}, weight.options());
  const at::Tensor losses = at::empty({tokens}, wide);
  for (std::int64_t first = 0; first < tokens; first += step) {
    const auto chunk = [&](const at::Tensor& tensor) {
      return tensor.slice(0, first, first + step);
    };
    const at::Tensor input = cast(chunk(problem.input));
    const Rows rows{.logits = all_logits.slice(0, 0, input.size(0)),
                    .target = chunk(problem.target),
                    .losses = chunk(losses),
                    .ignore_index = problem.ignore_index,
                    .scale = wants_input || wants_weight || wants_bias ? kLogitGradientScale : 0};
    multiply(rows.logits, input, weight.t(), bias, with_kernels);
    with_kernels ? softmax_by_kernel(rows) : softmax_by_aten(rows, vocab_size);

    if (wants_input) multiply(chunk(grad_input), rows.logits, weight, {}, with_kernels);
    if (wants_weight) {
      multiply(grad_weight, rows.logits.t(), input, first > 0 ? grad_weight : at::Tensor(),
               with_kernels);
    }
    if (wants_bias) {
      const at::Tensor sums = grad_bias.unsqueeze(0);
      multiply(sums, input.new_ones({1, input.size(0)}), rows.logits, sums, with_kernels);
    }
  }
  if (wants_weight && pads) grad_weight = grad_weight.slice(0, 0, vocab_size);
  if (wants_bias && pads) grad_bias = grad_bias.slice(0, 0, vocab_size);
  return {.loss_sum = losses.sum(), .gradients = {grad_input, grad_weight, grad_bias}};
}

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

/// Checking on a GPU would synchronise, so there a device-side assert reports it, as in LibTorch.
void check_targets(const at::Tensor& target, std::int64_t vocab_size, std::int64_t ignore_index) {
  if (!target.is_cpu()) return;
  for (const std::int64_t token :
       std::span(target.const_data_ptr<std::int64_t>(), target.numel())) {
    require((token >= 0 && token < vocab_size) || token == ignore_index, kCall, ": a target is ",
            token, "; it must be from 0 to ", vocab_size - 1, ", or ignore_index");
  }
}

/// The same loss from LibTorch's operators, which keep all the logits.
at::Tensor plain_loss(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                      const LinearCrossEntropyOptions& options) {
  const at::Tensor logits = at::linear(at::atleast_2d(input).flatten(0, -2), weight, options.bias);
  return at::cross_entropy_loss(
      logits.to(moment_type(logits.scalar_type())), target.flatten(), {},
      options.reduction == Reduction::kMean ? at::Reduction::Mean : at::Reduction::Sum,
      options.ignore_index);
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
  if (std::ranges::any_of(tensors, needs_stock_operators))
    return plain_loss(input, weight, target, options);
  const at::Tensor targets = dense(target.flatten());
  check_targets(targets, weight.size(0), options.ignore_index);
  if (options.reduction == Reduction::kMean) kept->divisor = targets.ne(options.ignore_index).sum();

  return LossFunction::apply(input.reshape({targets.numel(), input.size(-1)}), weight,
                             if_defined(bias), targets, kept);
}

}  // namespace ampengine::detail
