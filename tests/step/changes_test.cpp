// Changes to the model or the optimizer that do not go through the wrapper.
#include <sstream>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class Changes : public OnKernels {
 protected:
  /// A module with one weight of 1.
  static torch::nn::Linear one_weight() {
    torch::nn::Linear net(torch::nn::LinearOptions(1, 1).bias(false));
    net->to(device());
    net->weight.data().fill_(1);
    return net;
  }
  /// At a rate of 0.001, each moves the weight by an eighth of the bf16 spacing below 1.
  static void small_steps(AMPOptimizer& optimizer, const Tensor& weight, int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      optimizer.backward(weight.sum(torch::kFloat32) * 0.125);
      optimizer.step();
    }
  }
  [[nodiscard]] bool warned_once_of(const std::string& part) const {
    return warnings_.size() == 1 && warnings_[0].find(part) != std::string::npos;
  }
};
AMPENGINE_TEST_ON_DEVICES(Changes);

TEST_P(Changes, MastersCarryOverToTheNextWrapper) {
  for (const char* kind : {"stock", "fused", "initialize"}) {
    torch::nn::Linear net = one_weight();
    for (int round = 0; round < 10; ++round) {
      const std::shared_ptr<torch::optim::Optimizer> sgd =
          kind == std::string("fused")
              ? get_optimizer("sgd", net->parameters(), 0.001)
              : std::make_shared<torch::optim::SGD>(net->parameters(), 0.001);
      AMPOptimizer optimizer =
          round > 0 && kind == std::string("initialize")
              ? std::get<1>(initialize(net, sgd, torch::nn::MSELoss(), torch::kBFloat16))
              : std::get<1>(convert_to_naive_amp(net, sgd, {.dtype = torch::kBFloat16}));
      small_steps(optimizer, net->weight, 10);
    }
    EXPECT_TRUE(identical(net->weight[0], tensor({0.9875}, torch::kBFloat16))) << kind;
  }
  EXPECT_EQ(warnings_.size(), 0);
}

TEST_P(Changes, MastersEndWithTheirModel) {
  torch::nn::Linear net = one_weight();
  const auto memory = net->weight.storage().getWeakStorageImpl();
  convert_to_naive_amp(net, get_optimizer("sgd", net->parameters(), 1));
  EXPECT_FALSE(memory.expired());
  net = nullptr;
  EXPECT_TRUE(memory.expired());
}

TEST_P(Changes, SavingSwappedInWeightsLeavesTheMasters) {
  torch::nn::Linear net = one_weight();
  auto [model, optimizer] = convert_to_naive_amp(
      net, get_optimizer("sgd", net->parameters(), 0.001), {.dtype = torch::kBFloat16});
  std::stringstream file;
  for (int step = 0; step < 100; ++step) {
    small_steps(optimizer, net->weight, 1);
    const Tensor own = net->weight.detach().clone();
    net->weight.data().fill_(3);
    file.str("");
    save_checkpoint(file, step, model, optimizer);
    EXPECT_TRUE(close(optimizer.state_dict().tensors.at("master.0"), {3}));
    net->weight.data().copy_(own);
  }
  EXPECT_TRUE(close(optimizer.state_dict().tensors.at("master.0"), {0.9875}, 1e-5));
  EXPECT_TRUE(close(load_weights(file).at("weight"), {3}));
}

struct WithHead : torch::nn::Module {
  Tensor forward(const Tensor& x) { return head(body(x)); }
  torch::nn::Linear body = register_module("body", torch::nn::Linear(3, 5));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(5, 2));
};

TEST_P(Changes, AReplacedHeadIsNamedUnlessTheOptimizerGetsIt) {
  for (const std::string way : {"replaced", "assigned", "added"}) {
    const auto net = std::make_shared<WithHead>();
    net->to(device());
    AMPOptimizer optimizer(get_optimizer("adam", net->parameters(), 0.1), std::nullopt, {}, net);
    warnings_.clear();
    for (int step = 0; step < 3; ++step) {
      if (step == 1) {
        net->head = torch::nn::Linear(5, 7);
        net->head->to(device());
        if (way != "assigned") net->replace_module("head", net->head);
        if (way == "added") add_param_group(optimizer, {.params = net->head->parameters()});
      }
      optimizer.zero_grad();
      optimizer.backward(net->forward(torch::ones({1, 3}, device())).sum());
      optimizer.step();
    }
    EXPECT_TRUE(way == "added" ? warnings_.empty() : warned_once_of("head.weight")) << way;
  }
}

TEST_P(Changes, AFusedGroupsOptionsCanBeCastToLibTorchs) {
  const Tensor weight = parameter({1}, {0.25});
  FusedAdam adam({weight}, {.lr = 0.5});
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): as LibTorch programs do
  auto& options = static_cast<torch::optim::AdamWOptions&>(adam.param_groups()[0].options());
  ASSERT_EQ(options.lr(), 0.5);
  options.lr(0.1).weight_decay(0.5).betas({0.5, 0.75});
  adam.step();
  EXPECT_TRUE(close(weight, {0.85}));
  EXPECT_EQ(adam.config().betas, std::tuple(0.5, 0.75));
  adam.configure(0, {.eps = 0.125});
  EXPECT_EQ(options.eps(), 0.125);
  options.amsgrad(true);
  EXPECT_TRUE(throws([&] { adam.step(); }, "amsgrad"));

  FusedSGD sgd({weight});
  dynamic_cast<torch::optim::SGDOptions&>(sgd.param_groups()[0].options()).lr(1).momentum(0.5);
  sgd.step();
  sgd.step();
  EXPECT_TRUE(close(weight, {0.85 - 0.25 - 0.375}));
}

}  // namespace
}  // namespace ampengine::test
