// The names that the docs' snippets take for granted. A snippet may hide any with its own.
#pragma once

#include <ampengine/lm.h>
#include <torch/script.h>

#include <iostream>

namespace lm = ampengine::lm;

struct Samples : torch::data::Dataset<Samples> {
  torch::data::Example<> get(std::size_t index) override;
  [[nodiscard]] std::optional<std::size_t> size() const override;
};

struct AroundSnippets : torch::nn::Module, Samples {
  using Loader =
      decltype(ampengine::get_dataloader(Samples().map(torch::data::transforms::Stack<>())));

  torch::nn::Sequential net;
  torch::nn::CrossEntropyLoss loss;
  std::shared_ptr<torch::optim::Optimizer> adam, adamw, first, second, positions_adam, colours_sgd;
  ampengine::AMPModel<torch::nn::SequentialImpl> model;
  ampengine::AMPOptimizer optimizer;
  ampengine::AMPCriterion<torch::nn::CrossEntropyLossImpl> criterion;
  Samples dataset;
  Loader loader;
  std::function<torch::Tensor(torch::Tensor, torch::Tensor)> block;
  std::vector<torch::Tensor> matrices, biases, hidden_matrices, all_the_rest, first_parameters,
      means, weights;
  torch::Tensor x, mask, images, labels, tokens, targets, weight, bias, a, b, head_weight, residual,
      attention_output, norm_weight, positions, new_positions, opacity;
  std::int64_t epoch, epochs, saved_epoch, saved_samples;
  double scale;
  torch::Dtype dtype;
  ampengine::AMPOptions options;
  ampengine::QuantizedWeight base;

  void train_step();
  double tokens_in(const torch::data::Example<>& batch);
};
