// The layers of LibTorch's transformers under 16-bit autocast on the CPU. See serve.h.
#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <cmath>
#include <numeric>
#include <span>

#include "amp/serve.h"
#include "ampengine/ops/dropout.h"
#include "hooks/stock_attention.h"
#include "ops/casts.h"
#include "ops/kernel_op.h"
#include "ops/linear.h"
#include "ops/stock_layers.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

at::Tensor serve_layer(const LinearCall& call) {
  const std::int64_t in_dim = call.weight_is_transposed ? 0 : 1;
  if (!is_served(call.input) || !is_served(call.weight) || call.input.dim() < 1 ||
      call.weight.dim() != 2 || call.input.size(-1) != call.weight.size(in_dim) ||
      !is_absent_or(call.bias, call.weight.size(1 - in_dim))) {
    return {};
  }
  return own_linear(call);
}

at::Tensor serve_linear(c10::ScalarType type, const at::Tensor& input, const at::Tensor& weight,
                        const MaybeTensor& bias) {
  return serve_layer(
      {.input = input, .weight = weight, .bias = bias.value_or(at::Tensor()), .dtype = type});
}

at::Tensor serve_matmul(c10::ScalarType type, const at::Tensor& a, const at::Tensor& b) {
  // int8 is for a layer's weight, which comes transposed. The rows of another matrix may be tokens,
  // and those must not share a scale.
  const bool int8 = multiplies_in_int8() && is_served(b) && b.dim() == 2 && b.stride(0) == 1;
  return serve_layer(
      {.input = a, .weight = b, .dtype = type, .weight_is_transposed = true, .int8 = int8});
}

at::Tensor serve_mm(c10::ScalarType type, const at::Tensor& a, const at::Tensor& b) {
  return is_served(a) && a.dim() == 2 ? serve_matmul(type, a, b) : at::Tensor();
}

at::Tensor serve_addmm(c10::ScalarType type, const at::Tensor& bias, const at::Tensor& a,
                       const at::Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  const bool plain =
      is_served(bias) && is_served(a) && a.dim() == 2 && beta.equal(1) && alpha.equal(1);
  if (!plain) return {};
  return serve_layer(
      {.input = a, .weight = b, .bias = bias, .dtype = type, .weight_is_transposed = true});
}

at::Tensor serve_embedding(c10::ScalarType /*type*/, const at::Tensor& weight,
                           const at::Tensor& indices, c10::SymInt padding_index,
                           bool scale_grad_by_freq, bool sparse) {
  // Our backward skips unused rows, which gains little with fewer rows than lookups.
  if (!is_served(weight) || weight.dim() != 2 || !weight.requires_grad() || scale_grad_by_freq ||
      sparse || !indices.defined() || !indices.is_cpu() || indices.is_nested() ||
      indices.numel() == 0 || indices.numel() >= weight.size(0)) {
    return {};
  }
  return own_embedding(weight, indices, padding_index.expect_int());
}

at::Tensor serve_layer_norm(c10::ScalarType /*type*/, const at::Tensor& input,
                            c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                            const MaybeTensor& bias, double eps, bool /*cudnn_enable*/) {
  if (!is_served(input)) return {};
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(normalized_shape);
  const std::int64_t outer = input.dim() - std::ssize(shape);
  if (shape.empty() || outer < 0 || input.sizes().slice(outer) != shape ||
      !is_absent_or(weight, shape) || !is_absent_or(bias, shape) ||
      c10::multiply_integers(shape) > kWidestNorm) {
    return {};
  }
  return own_layer_norm(input, c10::multiply_integers(shape), weight.value_or(at::Tensor()),
                        bias.value_or(at::Tensor()), eps);
}

/// Applies a function of contiguous tensors so that the result has the input's order in memory, as
/// those of LibTorch's elementwise operators have.
at::Tensor keeping_order(const at::Tensor& input, const auto& elementwise) {
  if (input.is_contiguous()) return elementwise(input);
  const std::vector<std::int64_t> strides = at::infer_dense_strides(input.sizes(), input.strides());
  at::DimVector order(input.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t dim) { return strides[dim]; });
  at::DimVector back(order.size());
  for (std::int64_t i = 0; i < input.dim(); ++i) back[order[i]] = i;
  return as_no_view(elementwise(input.permute(order)).permute(back));
}

at::Tensor serve_gelu(c10::ScalarType /*type*/, const at::Tensor& input,
                      std::string_view approximate) {
  if (!is_served(input) || (approximate != "tanh" && approximate != "none")) return {};
  return keeping_order(input,
                       [&](const at::Tensor& x) { return own_gelu(x, approximate == "tanh"); });
}

at::Tensor serve_dropout(c10::ScalarType /*type*/, const at::Tensor& input, double p, bool train) {
  if (!is_served(input) || !train || !(p > 0 && p < 1)) return {};
  return keeping_order(input, [&](const at::Tensor& x) { return ampengine::dropout(x, p, train); });
}

at::Tensor serve_attention(c10::ScalarType type, const at::Tensor& query, const at::Tensor& key,
                           const at::Tensor& value, const MaybeTensor& maybe_mask, double dropout,
                           bool causal, std::optional<double> scale, bool enable_gqa) {
  constexpr std::int64_t kFewestQueries = 8;  // the kernel always works on a whole block of them
  if (!is_served(query) || !is_served(key) || !is_served(value) || query.dim() != 4 ||
      key.dim() != 4 || value.sizes() != key.sizes() || key.size(3) != query.size(3) ||
      key.size(0) != query.size(0) ||
      (enable_gqa ? query.size(1) % key.size(1) != 0 : query.size(1) != key.size(1)) ||
      query.size(2) < kFewestQueries || !(dropout >= 0 && dropout < 1)) {
    return {};
  }
  AttentionCall call{.causal = causal,
                     .scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))),
                     .dropout = dropout};
  if (!is_absent(maybe_mask)) {
    at::Tensor mask = maybe_mask.value_or(at::Tensor());
    if (mask.scalar_type() == at::kBool) mask = at::where(mask, 0.0, -HUGE_VAL);
    const at::DimVector scores{query.size(0), query.size(1), query.size(2), key.size(2)};
    if (causal || !is_served(mask) || mask.requires_grad() || mask.dim() < 2 ||
        !at::is_expandable_to(mask.sizes(), scores)) {
      return {};
    }
    call.mask = mask.to(type).expand(scores);
  }
  // LibTorch's result is laid out like the query where its fused kernel runs, and else contiguous.
  const bool like_query = dropout == 0 && query.stride(3) == 1;
  call.output_strides = like_query
                            ? at::DimVector(at::infer_dense_strides(query.sizes(), query.strides()))
                            : c10::contiguous_strides(query.sizes());
  if (call.output_strides.back() != 1) return {};
  return own_attention(query.to(type), key.to(type), value.to(type), call);
}

/// See hooks/stock_attention.h.
void multiply_batches(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  const at::Tensor a = torch::jit::peek(*stack, 0, 2).toTensor();
  const at::Tensor b = torch::jit::peek(*stack, 1, 2).toTensor();
  const bool is_scores = is_stock_scores(a, b);
  const auto type = autocast_type_of_model_call();
  if (type && (is_scores || is_cut_into_heads(b)) && is_served(a) && is_served(b) && a.dim() == 3 &&
      a.size(0) == b.size(0) && a.size(2) == b.size(1)) {
    torch::jit::drop(*stack, 2);
    stack->emplace_back(own_bmm(a, b, *type, is_scores ? at::kFloat : *type));
    return;
  }
  share_weight_casts(op, keys, stack);
}

// NOLINTBEGIN(bugprone-throwing-static-initialization,cert-err58-cpp): LibTorch's way to register
AMPENGINE_BEFORE_AUTOCAST(library) {
  namespace ops = at::_ops;
  serve_op<ops::linear, serve_linear>(library);
  serve_op<ops::matmul, serve_matmul>(library);
  serve_op<ops::mm, serve_mm>(library);
  serve_op<ops::addmm, serve_addmm>(library);
  serve_op<ops::embedding, serve_embedding>(library);
  serve_op<ops::layer_norm, serve_layer_norm>(library);
  serve_op<ops::gelu, serve_gelu>(library);
  serve_op<ops::dropout, serve_dropout>(library);
  serve_op<ops::scaled_dot_product_attention, serve_attention>(library);
  library.impl("bmm", torch::CppFunction::makeFromBoxedFunction<multiply_batches>());
  for (const char* name : {"baddbmm", "addbmm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<share_weight_casts>());
}
// NOLINTEND(bugprone-throwing-static-initialization,cert-err58-cpp)

}  // namespace

void share_weight_casts(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  if (const auto type = autocast_type_of_model_call()) {
    const std::size_t count = op.schema().arguments().size();
    for (c10::IValue& argument : std::span(*stack).last(count)) {
      if (argument.isTensor() && is_served(argument.toTensor()) &&
          argument.toTensor().scalar_type() == at::kFloat) {
        argument = shared_cast(argument.toTensor(), *type);
      }
    }
  }
  op.redispatchBoxed(after_autocast_key(keys), stack);
}

}  // namespace ampengine::detail
