// The parts that GPT-2 and Llama share.
#pragma once

#include <torch/nn/module.h>

#include "ampengine/lm/config/shape.h"
#include "ampengine/ops/quantized.h"

namespace ampengine::lm {

/// A frozen matrix's parameter may hold the data of a `QuantizedWeight`.
inline bool is_quantized(const torch::Tensor& matrix) { return matrix.dtype() == torch::kUInt8; }

/// Calls `use` with the matrix as what it is.
torch::Tensor with_matrix(const torch::Tensor& matrix, std::int64_t columns, const auto& use) {
  return is_quantized(matrix) ? use(QuantizedWeight(matrix, columns)) : use(matrix);
}

/// `torch::linear` and `torch::embedding`, for either kind of matrix.
torch::Tensor project(const torch::Tensor& x, const torch::Tensor& matrix,
                      const torch::Tensor& bias = {});
torch::Tensor look_up(const torch::Tensor& matrix, std::int64_t columns, const torch::Tensor& ids,
                      std::int64_t padding_id = -1);

/// A linear layer, which may have a LoRA adapter. Its weight starts uninitialised.
struct Linear : torch::nn::Module {
  Linear(std::int64_t in, std::int64_t out, bool with_bias);

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const;
  /// As in PEFT, `lora_b` starts at zero, so that the layer computes what it did.
  void add_adapter(const LoraShape& lora);

  std::int64_t inputs;
  torch::Tensor weight;
  torch::Tensor bias;
  torch::Tensor lora_a;
  torch::Tensor lora_b;
  double lora_scale = 0;
  double lora_dropout = 0;
};

/// The residual stream. The last branch waits for the next norm, whose kernel also adds it.
struct Residual {
  torch::Tensor sum;
  torch::Tensor branch = {};
};

/// Layer norm for GPT-2, and RMS norm for Llama. Its name keeps it fp32 among 16-bit weights.
struct Norm : torch::nn::Module {
  explicit Norm(const Shape& shape);

  [[nodiscard]] torch::Tensor forward(Residual& x) const;

  std::optional<double> rms_eps;
  torch::Tensor weight;
  torch::Tensor bias;
};

/// Where the tokens of a forward stand.
struct Positions {
  std::int64_t past = 0;         ///< Tokens before them, in a key-value cache.
  torch::Tensor documents = {};  ///< See `LanguageModel::forward`.
  torch::Tensor cos = {};        ///< Llama's rotary tables.
  torch::Tensor sin = {};
  torch::Tensor* cached = nullptr;  ///< This layer's part of the cache, if there is one.
};

/// Causal attention of [batch, heads, time, head width] tensors, as [batch, time, width]. With a
/// `window` above 0, a query sees only that many keys.
torch::Tensor attend(const torch::Tensor& query, torch::Tensor key, torch::Tensor value,
                     double dropout, const Positions& positions, std::int64_t window = 0);

struct Block : torch::nn::Module {
  [[nodiscard]] virtual Residual add_to(Residual x, const Positions& positions) const = 0;

  /// From one tensor to one, so that an activation checkpoint keeps no more.
  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x, const Positions& positions) const {
    const Residual result = add_to({x}, positions);
    return result.sum + result.branch;
  }
};

}  // namespace ampengine::lm
