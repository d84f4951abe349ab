#include "ops/chunked_loss.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "hooks/dispatch.h"
#include "ops/casts.h"
#include "ops/kernel_op.h"
#include "ops/linear.h"
#include "runtime/quantized_data.h"

namespace ampengine::detail {
namespace {

/// GPUs multiply 16-bit matrices several times faster when their sides are multiples of this.
constexpr std::int64_t kVocabularyMultiple = 64;

std::int64_t padded_vocabulary(std::int64_t size) {
  return (size + kVocabularyMultiple - 1) / kVocabularyMultiple * kVocabularyMultiple;
}

/// An eighth of the tokens, within limits: each chunk costs a pass over the weight's gradient.
std::int64_t chunk_tokens(std::int64_t tokens) {
  const std::int64_t most = std::clamp<std::int64_t>((tokens + 7) / 8, 512, 2048);
  const std::int64_t chunks = std::max<std::int64_t>(1, (tokens + most - 1) / most);
  return ((tokens + chunks - 1) / chunks + 7) / 8 * 8;
}

/// Unless `scale` is 0, the logits are overwritten with their gradients times it.
struct Chunk {
  at::Tensor logits;  ///< Columns from `vocab_size` on are padding, and 0 before and after.
  at::Tensor target;
  at::Tensor losses;
  at::Tensor token_scales;  ///< May be undefined.
  std::int64_t vocab_size;
  std::int64_t ignore_index;
  double smoothing;
  double scale;
};

void softmax_by_kernel(const Chunk& chunk) {
  run_rows(kernels::CrossEntropy{.rows = {.dtype = dtype_of(chunk.logits),
                                          .count = chunk.logits.size(0),
                                          .width = chunk.vocab_size},
                                 .logits = address_of(chunk.logits),
                                 .stride = chunk.logits.size(1),
                                 .targets = address_of<std::int64_t>(chunk.target),
                                 .ignore_index = chunk.ignore_index,
                                 .smoothing = static_cast<float>(chunk.smoothing),
                                 .losses = address_of<float>(chunk.losses),
                                 .scale = static_cast<float>(chunk.scale),
                                 .row_scales = address_of<float>(chunk.token_scales)},
           chunk.logits.device());
}

/// `softmax_by_kernel` in ATen operators.
void softmax_of_slice(const Chunk& chunk) {
  at::Tensor logits = chunk.logits.slice(1, 0, chunk.vocab_size);
  const at::Tensor ignored = chunk.target.eq(chunk.ignore_index).unsqueeze(1);
  const at::Tensor target = chunk.target.unsqueeze(1).masked_fill(ignored, 0);
  const at::Tensor log_chances = at::log_softmax(logits, 1, chunk.losses.scalar_type());
  const at::Tensor picked = log_chances.gather(1, target);
  const at::Tensor losses = picked * (chunk.smoothing - 1);
  if (chunk.smoothing != 0) losses.sub_(log_chances.mean(1, /*keepdim=*/true), chunk.smoothing);
  chunk.losses.copy_(losses.masked_fill_(ignored, 0).squeeze(1));
  if (chunk.scale == 0) return;
  const at::Tensor scales = at::full_like(picked, chunk.scale);
  if (chunk.token_scales.defined()) scales.mul_(chunk.token_scales.unsqueeze(1));
  log_chances.exp_().scatter_(1, target, picked.expm1() + chunk.smoothing);
  if (chunk.smoothing != 0)
    log_chances.sub_(chunk.smoothing / static_cast<double>(chunk.vocab_size));
  at::mul_out(logits, log_chances, scales.masked_fill_(ignored, 0));
}

/// In slices, as it takes up to two fp32 copies of what it works on.
void softmax_by_aten(const Chunk& chunk) {
  const std::int64_t step = std::max<std::int64_t>(128, (chunk.logits.size(0) + 3) / 4);
  for (std::int64_t first = 0; first < chunk.logits.size(0); first += step) {
    Chunk slice = chunk;
    for (at::Tensor* tensor : {&slice.logits, &slice.target, &slice.losses, &slice.token_scales}) {
      if (tensor->defined()) *tensor = tensor->slice(0, first, first + step);
    }
    softmax_of_slice(slice);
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

}  // namespace

LossAndGradients chunked_loss(const LossProblem& problem) {
  const NoAutocast no_autocast;
  const c10::ScalarType type = problem.compute_type;
  const bool on_cpu = is_ordinary_cpu_tensor(problem.input);
  const std::int64_t tokens = problem.input.size(0);
  const std::int64_t vocab_size = problem.weight.size(0);
  const bool pads = !on_cpu && c10::isReducedFloatingType(type);
  const std::int64_t columns = pads ? padded_vocabulary(vocab_size) : vocab_size;
  const auto cast = [&](const at::Tensor& tensor) {
    return on_cpu && is_ordinary_cpu_tensor(tensor) ? cast_operand(tensor, type) : tensor.to(type);
  };
  const std::int64_t step = chunk_tokens(tokens);
  // Our kernels round the weight as they read it. Others would need a cast of it for each chunk.
  const std::int64_t width = problem.input.size(1);
  const bool is_packed = is_quantized(problem.weight);
  const bool reads_in_place =
      on_cpu && (is_packed || is_ordinary_cpu_tensor(problem.weight)) &&
      is_own(choose_kernel(at::kCPU, type, type, {step, vocab_size, width}));
  at::Tensor weight =
      is_packed && !reads_in_place ? dequantized(problem.weight, width, type) : problem.weight;
  if (!reads_in_place) weight = pads ? padded(weight, columns, type) : cast(weight);
  at::Tensor bias = padded(problem.bias, columns, type);
  if (bias.defined() && !is_plain(bias)) bias = plain_copy(bias, type);
  // The logits' gradients are scaled to fill fp16's range, so their sums may well pass it.
  const LinearProducts head{.weight = MatrixRef::of_weight(weight, width),
                            .dtype = type,
                            .int8 = problem.int8,
                            .gradients_overflow = false};

  const at::TensorOptions wide = weight.options().dtype(moment_type(type));
  const auto empty = [&](at::IntArrayRef sizes, const at::TensorOptions& options) {
    return on_cpu ? empty_output(sizes, options.dtype().toScalarType()) : at::empty(sizes, options);
  };
  const auto [wants_input, wants_weight, wants_bias] = problem.wanted;
  at::Tensor grad_input = wants_input ? empty(problem.input.sizes(), wide) : at::Tensor();
  const std::int64_t half = padded_vocabulary((columns + 1) / 2);
  const bool halves =
      c10::isReducedFloatingType(problem.weight.scalar_type()) && half < vocab_size && width > 0;
  std::vector<at::Tensor> grad_weight;
  if (wants_weight) grad_weight.push_back(empty({halves ? half : columns, width}, wide));
  if (wants_weight && halves) grad_weight.push_back(empty({columns - half, width}, wide));
  at::Tensor grad_bias = wants_bias ? at::zeros({columns}, wide) : at::Tensor();
  for (const at::Tensor& part : grad_weight) {
    if (tokens == 0) part.zero_();
  }

  const at::Tensor all_logits = empty({std::min(step, tokens), columns}, wide.dtype(type));
  const at::Tensor losses = at::empty({tokens}, wide);
  for (std::int64_t first = 0; first < tokens; first += step) {
    const auto chunk = [&](const at::Tensor& tensor) {
      return tensor.defined() ? tensor.slice(0, first, first + step) : tensor;
    };
    const at::Tensor input = cast(chunk(problem.input));
    const Chunk rows{.logits = all_logits.slice(0, 0, input.size(0)),
                     .target = chunk(problem.target),
                     .losses = chunk(losses),
                     .token_scales = chunk(problem.token_scales),
                     .vocab_size = vocab_size,
                     .ignore_index = problem.ignore_index,
                     .smoothing = problem.smoothing,
                     .scale = wants_input || wants_weight || wants_bias ? kLogitGradientScale : 0};
    gemm(head.forward(input, bias), rows.logits);
    is_ordinary_tensor(rows.logits) ? softmax_by_kernel(rows) : softmax_by_aten(rows);

    if (wants_input) gemm(head.input_gradient(rows.logits), chunk(grad_input));
    for (std::int64_t column = 0; const at::Tensor& part : grad_weight) {
      gemm(head.weight_gradient(rows.logits.narrow(1, column, part.size(0)), input,
                                first > 0 ? part : at::Tensor()),
           part);
      column += part.size(0);
    }
    if (wants_bias) {
      // A bias is a weight whose input is always 1.
      const at::Tensor sums = grad_bias.unsqueeze(1);
      gemm(head.weight_gradient(rows.logits, input.new_ones({input.size(0), 1}), sums), sums);
    }
  }
  if (wants_weight && pads)
    grad_weight.back() = grad_weight.back().slice(0, 0, vocab_size - (halves ? half : 0));
  grad_weight.resize(2);
  if (wants_bias && pads) grad_bias = grad_bias.slice(0, 0, vocab_size);
  return {.losses = losses,
          .gradients = {grad_input, grad_weight[0], grad_bias},
          .later_weight_rows = grad_weight[1]};
}

}  // namespace ampengine::detail
