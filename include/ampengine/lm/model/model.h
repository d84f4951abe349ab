// A decoder-only transformer, GPT-2's or Llama's, with the parameter names of transformers.
#pragma once

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>

#include <vector>

#include "ampengine/lm/model/layers.h"
#include "ampengine/optim/config.h"

namespace ampengine::lm {

/// What generation keeps of the tokens so far, so that each new one costs a single position.
struct KeyValueCache {
  std::int64_t length = 0;
  std::vector<torch::Tensor> layers;  ///< Keys and values: [2, batch, heads, length, head width].
};

class LanguageModel : public torch::nn::Module {
 public:
  /// From [batch, time] tokens to [batch, time, width] features.
  ///
  /// If rows hold several samples, `documents` has the place in its row where each token's sample
  /// starts. With a `cache`, which is not for training, the tokens follow those in it.
  torch::Tensor forward(const torch::Tensor& tokens, const torch::Tensor& documents = {},
                        KeyValueCache* cache = nullptr);

  /// The output projection.
  [[nodiscard]] const torch::Tensor& head() const { return head_ ? head_->weight : embedding_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }

  /// What trains. Matrices decay; norms and biases do not. With `muon`, the blocks' matrices are a
  /// third group.
  [[nodiscard]] std::vector<ParamGroup> groups(double weight_decay, bool muon = false) const;

  /// Leaves no parameter to train, and gives the matrices that are not quantized this type.
  void freeze(torch::Dtype dtype);
  /// Adds LoRA adapters, which are then all that trains.
  void add_adapters(const LoraShape& lora);
  /// Its adapters, if it has any, with the targets that were found.
  [[nodiscard]] const std::optional<LoraShape>& lora() const { return lora_; }

  /// If set, each block keeps only its input for backward.
  bool recompute = false;

 protected:
  explicit LanguageModel(Shape shape) : shape_(std::move(shape)) {}

  /// Returns the start of the residual stream, and adds to `positions` what the blocks need.
  virtual torch::Tensor embed(const torch::Tensor& tokens, Positions& positions) = 0;
  /// Registers the final norm and, unless it is tied, the output projection.
  void add_output(const char* norm_name);

  Shape shape_;
  torch::Tensor embedding_;
  torch::nn::ModuleList blocks_;

 private:
  std::shared_ptr<Norm> final_norm_;
  std::shared_ptr<Linear> head_;
  std::optional<LoraShape> lora_;
};

using Model = std::shared_ptr<LanguageModel>;

/// With random weights, to train from scratch.
Model make_gpt2(const Shape& shape);
/// With uninitialised matrices, to be loaded.
Model make_llama(const Shape& shape);

}  // namespace ampengine::lm
