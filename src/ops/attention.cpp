#include "ampengine/ops/attention.h"

#include <torch/csrc/autograd/custom_function.h>

#include "amp/widening_scope.h"
#include "diagnostics/require.h"
#include "kernels/cpu/attention.h"
#include "ops/cpu_op.h"
#include "optim/cpu_product.h"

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
at::Tensor empty_heads_like(const at::Tensor& tensor) {
  return at::empty_permuted(tensor.sizes(), {0, 2, 1, 3}, tensor.options());
}

kernels::cpu::Attention describe(const variable_list& qkv, AutogradContext* context) {
  return {.query = heads_of(qkv[0]),
          .key = heads_of(qkv[1]),
          .value = heads_of(qkv[2]),
          .batches = qkv[0].size(0),
          .heads = qkv[0].size(1),
          .time = qkv[0].size(2),
          .width = qkv[0].size(3),
          .dropout = context->saved_data["dropout"].toDouble(),
          .seed = static_cast<std::uint64_t>(context->saved_data["seed"].toInt())};
}

struct CausalAttention : torch::autograd::Function<CausalAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value, double dropout) {
    const variable_list qkv = {query, key, value};
    context->save_for_backward(qkv);
    context->saved_data["dropout"] = dropout;
    context->saved_data["seed"] = dropout > 0 ? draw_seed() : 0;
    at::Tensor out = empty_heads_like(query);
    kernels::cpu::attend(cpu_instruction_set(), libtorch_threads(), describe(qkv, context),
                         heads_of(out));
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    require<std::logic_error>(!at::GradMode::is_enabled(),
                              "causal_attention: it cannot be differentiated twice; with "
                              "create_graph, write the attention with matmul and softmax");
    const variable_list qkv = context->get_saved_variables();
    const at::Tensor upstream =
        grads[0]._is_zerotensor() ? grads[0].clone() : grads[0].to_dense().resolve_neg();
    variable_list result = c10::fmap(qkv, empty_heads_like);
    kernels::cpu::attend_backward(
        cpu_instruction_set(), libtorch_threads(), describe(qkv, context), heads_of(upstream),
        {.query = heads_of(result[0]), .key = heads_of(result[1]), .value = heads_of(result[2])});
    result.emplace_back();
    return result;
  }
};

}  // namespace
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
  if (fits(query) && fits(key) && fits(value) && query.numel() > 0 &&
      (dropout_p > 0 || detail::cpu_prefers_own_product(type))) {
    const auto cast = [&](const at::Tensor& tensor) { return tensor.to(type).resolve_neg(); };
    return detail::CausalAttention::apply(cast(query), cast(key), cast(value), dropout_p);
  }
  return at::scaled_dot_product_attention(query, key, value, std::nullopt, dropout_p,
                                          /*is_causal=*/true);
}

}  // namespace ampengine
