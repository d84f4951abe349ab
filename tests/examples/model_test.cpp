// The language-model library's networks and batches.
#include "ampengine/lm/model/model.h"

#include <ampengine/amp/amp_criterion.h>
#include <ampengine/amp/naive_amp.h>
#include <ampengine/ops/linear_cross_entropy.h>
#include <ampengine/optim/factory.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include <numeric>

#include "ampengine/lm/data/batches.h"
#include "data/packer.h"

namespace {

namespace lm = ampengine::lm;

// The batch makes their sums long.
TEST(ExampleModel, GradientsWithBf16WeightsAreWithinTwoPercentOfFp32s) {
  torch::set_num_threads(1);
  torch::manual_seed(1);
  const lm::Model net = lm::make_gpt2({.layers = 1,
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

/// A GPT-2 and two Llamas, with adapters and random weights.
std::vector<lm::Model> small_models() {
  torch::manual_seed(1);
  lm::Shape shape{.layers = 2, .heads = 2, .width = 16, .context = 40, .vocabulary = 9};
  std::vector<lm::Model> models = {lm::make_gpt2(shape)};
  shape.llama = {.key_value_heads = 1, .head_width = 4, .mlp_width = 24, .frequencies = {1, 0.1}};
  models.push_back(lm::make_llama(shape));
  shape.llama->head_norm = true;
  shape.llama->blocks = {{.rotates = false}, {.window = 5}};
  models.push_back(lm::make_llama(shape));
  for (const lm::Model& net : models) {
    net->add_adapters({.rank = 2, .alpha = 1});
    for (const torch::Tensor& parameter : net->parameters()) parameter.detach().normal_(0, 0.4);
  }
  return models;
}

TEST(ExampleModel, PackedSamplesHaveTheFeaturesThatTheyHaveAlone) {
  for (const lm::Model& net : small_models()) {
    const torch::Tensor tokens = torch::randint(9, {1, 40});
    std::vector<torch::Tensor> alone;
    for (const torch::Tensor& sample : tokens.split_with_sizes({7, 1, 32}, 1))
      alone.push_back(net->forward(sample));
    const torch::Tensor starts =
        torch::tensor({0, 7, 8}).repeat_interleave(torch::tensor({7, 1, 32}));
    const torch::Tensor error = net->forward(tokens, starts.unsqueeze(0)) - torch::cat(alone, 1);
    EXPECT_LT(error.abs().max().item<double>(), 1e-5);
  }
}

TEST(ExampleModel, ACacheGivesTheFeaturesOfTheWholeSequence) {
  const torch::NoGradGuard no_grad;
  for (const lm::Model& net : small_models()) {
    lm::KeyValueCache cache;
    for (int use = 0; use < 2; ++use, cache.length = 0) {
      const torch::Tensor tokens = torch::randint(9, {2, 40});
      std::vector<torch::Tensor> pieces;
      for (const torch::Tensor& piece : tokens.split_with_sizes({33, 1, 5, 1}, 1))
        pieces.push_back(net->forward(piece, {}, &cache));
      EXPECT_LT((torch::cat(pieces, 1) - net->forward(tokens)).abs().max().item<double>(), 1e-5);
    }
  }
}

TEST(ExampleBatches, PackedRowsComeOnceAnEpochInAnotherOrder) {
  for (const std::int32_t count : {1, 2, 13, 64, 300}) {
    lm::Packer packer(/*context=*/2);
    for (std::int32_t i = 0; i < count; ++i) packer.add(lm::Tokens{i, 1, i | lm::kCountsInLoss});
    const lm::Batches batches{
        .data = {packer.finish(), /*context=*/2, /*packed=*/true}, .rows = count, .seed = 5};
    for (const std::int64_t step : {1, 2}) {
      const lm::Batch batch = batches.for_step(step);
      const torch::Tensor ids = batch.tokens.select(1, 0);
      EXPECT_TRUE(std::get<0>(ids.sort()).equal(torch::arange(count)));
      EXPECT_TRUE(batch.targets.equal(torch::stack({torch::full_like(ids, lm::kIgnored), ids}, 1)));
      EXPECT_EQ(batch.weight(), count);
    }
    EXPECT_TRUE(count < 3 || !batches.for_step(1).tokens.equal(batches.for_step(2).tokens));
  }
}

TEST(ExampleBatches, ALongSampleGoesOnInOtherRowsAndLosesNoTarget) {
  lm::Packer packer(/*context=*/4);
  lm::Tokens sample(15);
  std::iota(sample.begin(), sample.end(), 0);
  for (std::size_t i = 6; i < sample.size(); ++i) sample[i] |= lm::kCountsInLoss;
  EXPECT_TRUE(packer.add(sample));
  const lm::Batches batches{.data = {packer.finish(), /*context=*/4, /*packed=*/true}, .rows = 3};
  EXPECT_EQ(batches.data.rows(), 3);  // the first piece has nothing that counts
  const lm::Batch batch = batches.for_step(1);
  const torch::Tensor counts = batch.targets.ne(lm::kIgnored);
  EXPECT_TRUE(std::get<0>(batch.targets.masked_select(counts).sort()).equal(torch::arange(6, 15)));
  EXPECT_TRUE(batch.targets.masked_select(counts).equal(batch.tokens.masked_select(counts) + 1));
}

}  // namespace
