#include "ampengine/lm/model/layers.h"

#include <cmath>

#include "ampengine/ops/attention.h"
#include "ampengine/ops/dropout.h"
#include "ampengine/ops/lora.h"
#include "ampengine/ops/norm.h"

namespace ampengine::lm {

torch::Tensor project(const torch::Tensor& x, const torch::Tensor& matrix,
                      const torch::Tensor& bias) {
  return is_quantized(matrix) ? ampengine::linear(x, {matrix, x.size(-1)}, bias)
                              : torch::linear(x, matrix, bias);
}

torch::Tensor look_up(const torch::Tensor& matrix, std::int64_t columns, const torch::Tensor& ids,
                      std::int64_t padding_id) {
  return is_quantized(matrix) ? ampengine::embedding({matrix, columns}, ids)
                              : torch::embedding(matrix, ids, padding_id);
}

Linear::Linear(std::int64_t in, std::int64_t out, bool with_bias)
    : inputs(in),
      weight(register_parameter("weight", torch::empty({out, in}))),
      bias(with_bias ? register_parameter("bias", torch::zeros(out)) : torch::Tensor()) {}

torch::Tensor Linear::forward(const torch::Tensor& x) const {
  if (!lora_a.defined()) return project(x, weight, bias);
  if (lora_dropout > 0 && is_training()) {
    const torch::Tensor low = torch::linear(ampengine::dropout(x, lora_dropout, true), lora_a);
    return project(x, weight, bias).add(torch::linear(low, lora_b), lora_scale);
  }
  return with_matrix(weight, inputs, [&](const auto& matrix) {
    return ampengine::lora_linear(x, matrix, bias, lora_a, lora_b, lora_scale);
  });
}

void Linear::add_adapter(const LoraShape& lora) {
  const double bound = 1 / std::sqrt(static_cast<double>(inputs));
  const torch::Tensor random = torch::empty({lora.rank, inputs}).uniform_(-bound, bound);
  lora_a = register_parameter("lora_A", random.to(weight.device()));
  lora_b = register_parameter("lora_B", torch::zeros({weight.size(0), lora.rank}, weight.device()));
  lora_scale = lora.alpha / static_cast<double>(lora.rank);
  lora_dropout = lora.dropout;
}

Norm::Norm(const Shape& shape) : weight(register_parameter("weight", torch::ones(shape.width))) {
  if (shape.llama) {
    rms_eps = shape.llama->norm_eps;
  } else if (shape.bias) {
    bias = register_parameter("bias", torch::zeros(shape.width));
  }
}

torch::Tensor Norm::forward(Residual& x) const {
  if (!x.branch.defined()) {
    return rms_eps ? ampengine::rms_norm(x.sum, weight, *rms_eps)
                   : ampengine::layer_norm(x.sum, weight, bias);
  }
  const auto [sum, normed] = rms_eps ? ampengine::add_rms_norm(x.sum, x.branch, weight, *rms_eps)
                                     : ampengine::add_layer_norm(x.sum, x.branch, weight, bias);
  x = {sum};
  return normed;
}

torch::Tensor attend(const torch::Tensor& query, torch::Tensor key, torch::Tensor value,
                     double dropout, const Positions& positions, std::int64_t window) {
  if (torch::Tensor* cached = positions.cached) {
    const torch::Tensor fresh = torch::stack({key, value});
    *cached = positions.past > 0 ? torch::cat({*cached, fresh}, 3) : fresh;
    key = (*cached)[0];
    value = (*cached)[1];
  }
  if (window == 0 || window >= key.size(2)) {
    return ampengine::causal_attention(query, key, value, dropout, positions.documents)
        .transpose(1, 2)
        .flatten(2);
  }
  torch::Tensor visible =  // (queries, keys), or (batch, 1, queries, keys) with documents
      torch::ones({query.size(2), key.size(2)}, query.options().dtype(torch::kBool))
          .tril(positions.past)
          .triu(positions.past - window + 1);
  if (const torch::Tensor& starts = positions.documents; starts.defined())
    visible = (visible & starts.unsqueeze(2).eq(starts.unsqueeze(1))).unsqueeze(1);
  return torch::scaled_dot_product_attention(query, key, value, visible, dropout,
                                             /*is_causal=*/false, /*scale=*/std::nullopt,
                                             /*enable_gqa=*/true)
      .transpose(1, 2)
      .flatten(2);
}

}  // namespace ampengine::lm
