// GPT-2's architecture, with its parameter names.
#pragma once

#include <ampengine/optim/config.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <vector>

#include "run/presets.h"

namespace gpt {

/// What generation keeps of the tokens so far, so that each new one costs a single position.
struct KeyValueCache {
  std::int64_t length = 0;
  std::vector<torch::Tensor> layers;  ///< Keys and values: [2, batch, heads, context, head width].
};

class GptImpl : public torch::nn::Module {
 public:
  /// With `recompute`, each block keeps only its input for backward.
  explicit GptImpl(const Shape& shape, bool recompute = false);

  /// From [batch, time] tokens to [batch, time, width] features. With a `cache`, which is not for
  /// training, the tokens follow those in it, and are added to it.
  torch::Tensor forward(const torch::Tensor& tokens, KeyValueCache* cache = nullptr);

  /// The output projection, which is the token embedding.
  [[nodiscard]] const torch::Tensor& head() const { return wte_->weight; }
  [[nodiscard]] std::int64_t context() const { return wpe_->weight.size(0); }

  /// Matrices decay; norms and biases do not. With `muon`, the blocks' matrices are a third group.
  [[nodiscard]] std::vector<ampengine::ParamGroup> groups(double weight_decay,
                                                          bool muon = false) const;

 private:
  double dropout_;
  bool recompute_;
  torch::nn::Embedding wte_;
  torch::nn::Embedding wpe_;
  torch::nn::ModuleList blocks_;
  std::shared_ptr<struct Norm> ln_f_;
};
TORCH_MODULE(Gpt);

}  // namespace gpt
