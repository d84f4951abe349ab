#include "model/layers.h"

#include <ampengine/ops/attention.h>
#include <ampengine/ops/lora.h>
#include <ampengine/ops/norm.h>

#include <cmath>

namespace gpt {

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
  return with_matrix(weight, inputs, [&](const auto& matrix) {
    return ampengine::lora_linear(x, matrix, bias, lora_a, lora_b, lora_scale);
  });
}

void Linear::add_adapter(const LoraShape& lora) {
  const double bound = 1 / std::sqrt(static_cast<double>(inputs));
  lora_a = register_parameter("lora_A", torch::empty({lora.rank, inputs}).uniform_(-bound, bound));
  lora_b = register_parameter("lora_B", torch::zeros({weight.size(0), lora.rank}));
  lora_scale = lora.alpha / static_cast<double>(lora.rank);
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
                     double dropout, const Positions& positions) {
  if (torch::Tensor* cached = positions.cached) {
    const torch::Tensor fresh = torch::stack({key, value});
    *cached = positions.past > 0 ? torch::cat({*cached, fresh}, 3) : fresh;
    key = (*cached)[0];
    value = (*cached)[1];
  }
  return ampengine::causal_attention(query, key, value, dropout, positions.documents)
      .transpose(1, 2)
      .flatten(2);
}

}  // namespace gpt
