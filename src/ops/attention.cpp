#include "ampengine/ops/attention.h"

#include <cmath>

#include "base/require.h"
#include "kernels/layers/attention.h"
#include "ops/cpu_op.h"
#include "ops/stock_layers.h"
#include "runtime/gemm.h"

namespace ampengine {
namespace detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

kernels::cpu::Heads heads_of(const at::Tensor& tensor) {
  kernels::cpu::Heads heads{.matrix = matrix_of(tensor), .head_stride = tensor.stride(1)};
  heads.matrix.batch_stride = tensor.stride(0);
  return heads;
}

/// With time outside the heads in memory, so that joining the heads afterwards copies nothing.
at::DimVector strides_by_time(const at::Tensor& tensor) {
  const std::int64_t width = tensor.size(3);
  return {tensor.size(2) * tensor.size(1) * width, width, tensor.size(1) * width, 1};
}

/// `tensors`: the query, key and value with dense rows, and the mask.
kernels::cpu::Attention describe(const variable_list& tensors, AutogradContext* context) {
  auto& saved = context->saved_data;
  return {.query = heads_of(tensors[0]),
          .key = heads_of(tensors[1]),
          .value = heads_of(tensors[2]),
          .mask = tensors[3].defined() ? heads_of(tensors[3]) : kernels::cpu::Heads{},
          .batches = tensors[0].size(0),
          .heads = tensors[0].size(1),
          .queries = tensors[0].size(2),
          .keys = tensors[1].size(2),
          .width = tensors[0].size(3),
          .causal = saved["causal"].toBool(),
          .scale = static_cast<float>(saved["scale"].toDouble()),
          .dropout = saved["dropout"].toDouble(),
          .seed = static_cast<std::uint64_t>(saved["seed"].toInt())};
}

/// The factors by which the kernel's dropout multiplies the attention weights.
at::Tensor dropout_factors(const kernels::cpu::Attention& in) {
  at::Tensor factors = at::ones({in.batches, in.heads, in.queries, in.keys}, at::kFloat);
  auto* row = factors.mutable_data_ptr<float>();
  for (std::int64_t i = 0; i < in.batches * in.heads * in.queries; ++i, row += in.keys)
    cpu_instruction_set().dropout(kernels::Dtype::kF32, row, row, in.keys,
                                  {in.dropout, in.seed, i});
  return factors;
}

at::Tensor plain_attention(const variable_list& qkv, const at::Tensor& mask,
                           const kernels::cpu::Attention& in) {
  at::Tensor scores = qkv[0].matmul(qkv[1].mT()) * in.scale;
  if (mask.defined()) scores = scores + mask;
  if (in.causal)
    scores = scores.masked_fill(at::ones({in.queries, in.keys}, at::kBool).triu(1), -HUGE_VAL);
  const at::Tensor weights = at::_safe_softmax(scores, -1);
  return (in.dropout > 0 ? weights * dropout_factors(in) : weights).matmul(qkv[2]);
}

struct AttentionFunction {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const AttentionCall& call) {
    const variable_list tensors = {query, key, value, call.mask};
    context->save_for_backward(tensors);
    context->saved_data["causal"] = call.causal;
    context->saved_data["scale"] = call.scale;
    context->saved_data["dropout"] = call.dropout;
    context->saved_data["seed"] = call.dropout > 0 ? draw_seed() : 0;
    at::Tensor out = empty_output(query.sizes(), call.output_strides, query.scalar_type());
    kernels::cpu::attend(cpu_instruction_set(), libtorch_threads(), describe(tensors, context),
                         heads_of(out));
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list tensors = context->get_saved_variables();
    const kernels::cpu::Attention attention = describe(tensors, context);
    variable_list result(tensors.begin(), tensors.begin() + 3);
    if (at::GradMode::is_enabled() || !is_ordinary_cpu_tensor(grads[0])) {
      result = differentiate(result, grads[0].to_dense(), [&](const variable_list& qkv) {
        return plain_attention(qkv, tensors[3], attention);
      });
    } else {
      for (at::Tensor& tensor : result)
        tensor = empty_output(tensor.sizes(), strides_by_time(tensor), tensor.scalar_type());
      kernels::cpu::attend_backward(
          cpu_instruction_set(), libtorch_threads(), attention, heads_of(with_dense_rows(grads[0])),
          {.query = heads_of(result[0]), .key = heads_of(result[1]), .value = heads_of(result[2])});
    }
    return result;
  }
};

/// LibTorch's choice, but flash attention in the place of cuDNN's, which it prefers on an H100.
/// cuDNN compiles a kernel with NVRTC for each new length, so once a token in generation, and flash
/// attention takes all that cuDNN is preferred for. A user who turns flash attention off gets
/// cuDNN.
at::Tensor attend_on_gpu(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         double dropout_p) {
  const auto cast = [](const at::Tensor& tensor) { return tensor.to(type_under_autocast(tensor)); };
  const at::Tensor q = cast(query);
  const at::Tensor k = cast(key);
  const at::Tensor v = cast(value);
  const auto choice = static_cast<at::SDPBackend>(
      at::_fused_sdp_choice(q, k, v, std::nullopt, dropout_p, /*is_causal=*/true));
  if (choice == at::SDPBackend::cudnn_attention && at::globalContext().userEnabledFlashSDP())
    return std::get<0>(
        at::_scaled_dot_product_flash_attention(q, k, v, dropout_p, /*is_causal=*/true));
  return at::scaled_dot_product_attention(q, k, v, std::nullopt, dropout_p, /*is_causal=*/true);
}

}  // namespace

at::Tensor own_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const AttentionCall& call) {
  return LikeBuiltIn<AttentionFunction>::apply(with_dense_rows(query), with_dense_rows(key),
                                               with_dense_rows(value), call);
}

}  // namespace detail

at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            double dropout_p) {
  using detail::require;
  constexpr const char* kCall = "causal_attention";
  require(query.defined() && key.defined() && value.defined(), kCall,
          ": query, key or value is an undefined tensor");
  require(query.dim() == 4 && key.sizes() == query.sizes() && value.sizes() == query.sizes(), kCall,
          ": the shapes are ", query.sizes(), ", ", key.sizes(), " and ", value.sizes(),
          "; all must be one [batch, heads, time, width]");
  require(dropout_p >= 0 && dropout_p < 1, kCall, ": dropout_p is ", dropout_p,
          "; it must be at least 0 and below 1");

  const c10::ScalarType type = detail::type_under_autocast(query);
  const auto fits = [&](const at::Tensor& tensor) {
    return detail::is_ordinary_cpu_tensor(tensor) && detail::type_under_autocast(tensor) == type;
  };
  if (fits(query) && fits(key) && fits(value) && query.numel() > 0) {
    return detail::own_attention(query.to(type), key.to(type), value.to(type),
                                 {.causal = true,
                                  .scale = 1 / std::sqrt(static_cast<double>(query.size(3))),
                                  .dropout = dropout_p,
                                  .output_strides = detail::strides_by_time(query)});
  }
  const auto has_tangent = [](const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); };
  if (has_tangent(query) || has_tangent(key) || has_tangent(value)) {
    // LibTorch's fused kernels have no forward derivative.
    return std::get<0>(at::_scaled_dot_product_attention_math(
        query.to(type), key.to(type), value.to(type), std::nullopt, dropout_p, /*is_causal=*/true));
  }
  if (query.is_cuda() && query.numel() > 0)
    return detail::attend_on_gpu(query, key, value, dropout_p);
  return at::scaled_dot_product_attention(query, key, value, std::nullopt, dropout_p,
                                          /*is_causal=*/true);
}

}  // namespace ampengine
