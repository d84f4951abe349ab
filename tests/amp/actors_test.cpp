#include <future>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

struct Policy : nn::Module {
  Tensor forward(const Tensor& boards) {
    return head(std::get<0>(memory(tower->forward(boards).flatten(2).transpose(1, 2))));
  }
  nn::Sequential tower = register_module(
      "tower", nn::Sequential(nn::Conv2d(nn::Conv2dOptions(3, 48, 3).padding(1)),
                              nn::BatchNorm2d(48), nn::GELU(), nn::Conv2d(48, 48, 3)));
  nn::LSTM memory = register_module("memory", nn::LSTM(nn::LSTMOptions(48, 40).batch_first(true)));
  nn::Linear head = register_module("head", nn::Linear(40, 5));
};

TEST(Actors, CallTheModelOnThreadsOfTheirOwnAndSeeEachUpdate) {
  torch::manual_seed(0);
  const auto net = std::make_shared<Policy>();
  net->eval();
  auto wrapped = initialize(net, get_optimizer("adam", net->parameters(), 0.01), nn::MSELoss(),
                            torch::kBFloat16);
  const auto& model = std::get<0>(wrapped);
  AMPOptimizer& optimizer = std::get<1>(wrapped);
  const Tensor boards = torch::randn({4, 3, 7, 7});
  const auto act = [&](std::int64_t actor) {
    const c10::InferenceMode inference(actor % 2 == 0);
    const torch::NoGradGuard no_grad;
    std::vector<Tensor> results(20);
    for (Tensor& result : results) result = model(boards.slice(0, 0, actor + 1));
    return results;
  };
  Tensor before;
  for (int update = 0; update < 3; ++update) {
    std::vector<std::future<std::vector<Tensor>>> actors(4);
    for (std::int64_t i = 0; i < 4; ++i) actors[i] = std::async(std::launch::async, act, i);
    optimizer.zero_grad();
    const Tensor learners = model(boards);
    optimizer.backward(learners.sin().sum());
    for (std::int64_t i = 0; i < 3; ++i) EXPECT_TRUE(identical(actors[i].get(), act(i)));
    EXPECT_TRUE(identical(actors[3].get().back(), learners));
    EXPECT_TRUE(update == 0 || !torch::equal(learners, before));
    before = learners;
    optimizer.step();
  }
}

}  // namespace
}  // namespace ampengine::test
