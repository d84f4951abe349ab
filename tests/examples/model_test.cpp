// The example's network.
#include "model/model.h"

#include <ampengine/amp/amp_criterion.h>
#include <ampengine/amp/naive_amp.h>
#include <ampengine/ops/linear_cross_entropy.h>
#include <ampengine/optim/factory.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

namespace {

// The batch makes their sums long.
TEST(ExampleModel, GradientsWithBf16WeightsAreWithinTwoPercentOfFp32s) {
  torch::set_num_threads(1);
  torch::manual_seed(1);
  const gpt::Model net = gpt::make_gpt2({.layers = 1,
                                         .heads = 2,
                                         .width = 32,
                                         .context = 256,
                                         .vocabulary = 65,
                                         .bias = true,
                                         .dropout = 0});
  // Skewed, as the letters of a text are, so that the gradients are not mere noise.
  const torch::Tensor text = (torch::rand({64, 257}).pow(3) * 65).to(torch::kInt64);
  const torch::Tensor tokens = text.slice(1, 0, -1);
  const torch::Tensor targets = text.slice(1, 1);
  const std::vector<torch::Tensor> want = torch::autograd::grad(
      {torch::cross_entropy_loss(torch::linear(net->forward(tokens), net->head()).flatten(0, 1),
                                 targets.flatten())},
      net->parameters());

  auto [model, optimizer] = ampengine::convert_to_naive_amp(
      net, ampengine::get_optimizer("adamw", net->parameters(), 0), {.dtype = torch::kBFloat16});
  const ampengine::AMPCriterion criterion(ampengine::linear_cross_entropy, torch::kBFloat16, net);
  optimizer.backward(criterion(model(tokens), net->head(), targets));
  const auto parameters = net->named_parameters();
  for (std::size_t i = 0; i < want.size(); ++i) {
    const torch::Tensor error = parameters[i].value().grad() - want[i];
    EXPECT_LT(error.abs().max().item<double>(), 0.02 * want[i].abs().max().item<double>())
        << parameters[i].key();
  }
}

TEST(ExampleModel, ACacheGivesTheFeaturesOfTheWholeSequence) {
  torch::manual_seed(1);
  const gpt::Model net =
      gpt::make_gpt2({.layers = 2, .heads = 2, .width = 16, .context = 40, .vocabulary = 9});
  const torch::NoGradGuard no_grad;
  for (const torch::Tensor& parameter : net->parameters()) parameter.normal_(0, 0.5);
  gpt::KeyValueCache cache;
  for (int use = 0; use < 2; ++use, cache.length = 0) {
    const torch::Tensor tokens = torch::randint(9, {2, 40});
    std::vector<torch::Tensor> pieces;
    for (const torch::Tensor& piece : tokens.split_with_sizes({33, 1, 5, 1}, 1))
      pieces.push_back(net->forward(piece, {}, &cache));
    EXPECT_LT((torch::cat(pieces, 1) - net->forward(tokens)).abs().max().item<double>(), 1e-5);
  }
}

}  // namespace
