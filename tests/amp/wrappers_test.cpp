#include <sstream>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class Wrappers : public OnKernels {
 protected:
  void SetUp() override {
    OnKernels::SetUp();
    if (IsSkipped() || HasFailure()) return;
    x_ = torch::randn({16, 8}).to(device());
    labels_ = torch::randint(4, {16}).to(device());
  }
  torch::Tensor x_;
  torch::Tensor labels_;
};
AMPENGINE_TEST_ON_DEVICES(Wrappers);

struct TwoInputs : torch::nn::Module {
  std::pair<torch::Tensor, int> forward(const torch::Tensor& x, int tag = 5) {
    if (tag < 0) throw std::runtime_error("negative tag");
    return {inner(x), tag};
  }
  torch::nn::Linear inner = register_module("inner", torch::nn::Linear(8, 4));
};

TEST_P(Wrappers, AnOptimizerOfAnotherModelIsWarnedOfAndThenRefused) {
  auto [model, optimizer, criterion] = initialize(
      small_mlp(device()), get_optimizer("adam", small_mlp(device())->parameters(), 1e-3),
      torch::nn::CrossEntropyLoss());
  for (int step = 0; step < 2; ++step) {
    optimizer.backward(criterion(model(x_), labels_));
    EXPECT_FALSE(optimizer.step().stepped());
  }
  ASSERT_EQ(warnings_.size(), 1);
  EXPECT_NE(warnings_[0].find("none of the optimizer's parameters"), std::string::npos);
  const auto train = [](auto& wrapped, AMPOptimizer& its_optimizer, const torch::Tensor& x) {
    for (int step = 2; step < 100; ++step) {
      its_optimizer.backward(wrapped(x).sum());
      its_optimizer.step();
    }
  };
  EXPECT_TRUE(throws<std::logic_error>([&] { train(model, optimizer, x_); }, "not from a copy's"));

  torch::nn::Sequential net = small_mlp(device());
  const torch::Tensor unused = net->register_parameter("later_head", tensor({0}));
  auto [with_head, of_head, loss] = initialize(net, get_optimizer("adam", {unused}, 1e-3),
                                               torch::nn::MSELoss(), torch::kBFloat16);
  EXPECT_NO_THROW(train(with_head, of_head, x_));
}

TEST_P(Wrappers, TheModelFeelsLikeAHolder) {
  auto net = std::make_shared<TwoInputs>();
  auto [model, optimizer, criterion] = initialize(
      net, get_optimizer("adam", net->parameters(), 0.1), torch::nn::MSELoss(), torch::kBFloat16);
  model->to(device());
  EXPECT_EQ(model(x_).first.scalar_type(), torch::kBFloat16);
  EXPECT_EQ(model->forward(x_, 9).second, 9);
  EXPECT_THROW(model(x_, -1), std::runtime_error);
  EXPECT_EQ((*model).forward(x_).first.scalar_type(), torch::kFloat32);
  EXPECT_EQ(model->named_parameters().keys(),
            (std::vector<std::string>{"inner.weight", "inner.bias"}));
  EXPECT_EQ(model.parameters()[0].scalar_type(), torch::kFloat32);
  model->eval();
  const torch::nn::Module& module = model;
  EXPECT_FALSE(module.is_training());
  EXPECT_EQ(criterion->name(), "torch::nn::MSELossImpl");

  std::stringstream stream;
  torch::save(model, stream);
  auto other = std::make_shared<TwoInputs>();
  AMPModel loaded(other, torch::kFloat16);
  torch::load(loaded, stream);
  EXPECT_TRUE(identical(other->parameters(), net->parameters()));
}

TEST_P(Wrappers, InitializeTakesItsOwnResults) {
  torch::nn::Sequential net = small_mlp(device());
  auto [model, optimizer, criterion] =
      initialize(net, get_optimizer("adam", net->parameters(), 0.1, {.betas = {0.9, 0.95}}),
                 [](const torch::Tensor& y) { return y.mm(y.t()); });
  auto [model2, optimizer2, criterion2] =
      initialize(model, optimizer.inner(), criterion, torch::kBFloat16);
  EXPECT_EQ(model2(x_).scalar_type(), torch::kBFloat16);
  EXPECT_EQ(criterion2(x_).scalar_type(), torch::kBFloat16);
  EXPECT_EQ(model(x_).scalar_type(), torch::kFloat16);
}

TEST_P(Wrappers, TheCriterionRunsUnderAutocast) {
  const AMPCriterion product([](const torch::Tensor& x) { return x.mm(x.t()); }, torch::kFloat16);
  EXPECT_EQ(product(x_).scalar_type(), torch::kFloat16);
  const AMPCriterion entropy(torch::nn::CrossEntropyLoss(), torch::kBFloat16);
  EXPECT_EQ(entropy->forward(x_.to(torch::kBFloat16), labels_).scalar_type(), torch::kFloat32);
}

TEST_P(Wrappers, EveryPrecisionFollowsFp32) {
  const auto train = [&](torch::Dtype dtype, bool fused) {
    torch::nn::Sequential net = small_mlp(device());
    torch::optim::AdamW stock(net->parameters(), 0.01);
    auto [model, optimizer, criterion] = initialize(
        net, fused ? detail::OptimizerRef(get_optimizer("adamw", net->parameters(), 0.01)) : stock,
        torch::nn::CrossEntropyLoss(), dtype, {.max_norm = 0.5, .scaler = {.init_scale = 1024}});
    std::vector<double> losses;
    for (int step = 0; step < 30; ++step) {
      optimizer.zero_grad();
      const torch::Tensor loss = criterion(model(x_), labels_);
      optimizer.backward(loss);
      EXPECT_TRUE(optimizer.step().stepped());
      losses.push_back(loss.item<double>());
    }
    EXPECT_EQ(optimizer.scaler().get_scale(), dtype == torch::kFloat16 ? 1024 : 1);
    return losses;
  };
  const std::vector<double> expected = train(torch::kFloat32, false);
  EXPECT_LT(expected.back(), expected.front() / 2);
  for (const auto dtype : {torch::kFloat32, torch::kBFloat16, torch::kFloat16}) {
    for (const bool fused : {false, true}) {
      EXPECT_TRUE(close(tensor(train(dtype, fused)), expected, 4 * epsilon(dtype) + 1e-5));
    }
  }
  EXPECT_EQ(warnings_, std::vector<std::string>());
}

TEST_P(Wrappers, OffIsBitIdenticalToAHandWrittenLoop) {
  torch::nn::Sequential plain = small_mlp(device());
  torch::nn::Sequential net = small_mlp(device());
  std::vector<torch::Tensor> with_tie = net->parameters();
  with_tie.push_back(with_tie.front());
  torch::optim::AdamW by_hand(plain->parameters(), 0.01);
  torch::optim::AdamW wrapped(with_tie, 0.01);
  auto [model, optimizer, criterion] =
      initialize(net, wrapped, torch::nn::CrossEntropyLoss(), std::nullopt, {.max_norm = 0.1});
  for (int step = 0; step < 10; ++step) {
    by_hand.zero_grad();
    torch::nn::CrossEntropyLoss()(plain->forward(x_), labels_).backward();
    const double norm = torch::nn::utils::clip_grad_norm_(plain->parameters(), 0.1);
    by_hand.step();
    optimizer.zero_grad();
    optimizer.backward(criterion(model(x_), labels_));
    EXPECT_NEAR(optimizer.step().grad_norm(), norm, 1e-6);
  }
  EXPECT_TRUE(identical(net->parameters(), plain->parameters()));
}

TEST_P(Wrappers, BackwardIgnoresTheUsersScope) {
  const torch::Tensor weight = torch::ones({8, 1}, device()).requires_grad_();
  const torch::Tensor loss = x_.mm(weight).sum();
  AMPOptimizer optimizer(get_optimizer("adam", {weight}, 0.1), torch::kBFloat16);
  const Autocast scope(device(), torch::kBFloat16);
  optimizer.backward(loss);
  EXPECT_TRUE(close(weight.grad().flatten(), x_.sum(0), 1e-5, 1e-5));
}

TEST_P(Wrappers, AResultKeepsItsOwnStep) {
  const torch::Tensor weight = parameter({0}, {3});
  AMPOptimizer optimizer(get_optimizer("adam", {weight}, 0.1), std::nullopt);
  const StepResult first = optimizer.step();
  weight.mutable_grad() = tensor({kInf});
  EXPECT_TRUE(optimizer.step().skipped());
  EXPECT_TRUE(first.stepped());
  EXPECT_EQ(first.grad_norm(), 3);
}

TEST_P(Wrappers, ABatchGivenUpAfterUnscaleDoesNotLeak) {
  const torch::Tensor weight = parameter({0});
  torch::optim::SGD sgd({weight}, 1);
  AMPOptimizer optimizer(sgd);
  optimizer.backward(weight.sum());
  optimizer.unscale_();
  EXPECT_TRUE(
      throws<std::logic_error>([&] { optimizer.backward(weight.sum()); }, "after unscale_"));
  optimizer.zero_grad();
  optimizer.backward(weight.sum());
  optimizer.step();
  EXPECT_EQ(weight.item<double>(), -1);
}

TEST_P(Wrappers, AClosureWorksUnderScaling) {
  const torch::Tensor weight = parameter({2});
  torch::optim::SGD sgd({weight}, 0.25);
  AMPOptimizer optimizer(sgd);
  const StepResult result = optimizer.step([&] {
    torch::Tensor loss = weight.square().sum();
    optimizer.backward(loss);
    return loss;
  });
  EXPECT_EQ(result.loss().item<double>(), 4);
  EXPECT_EQ(weight.item<double>(), 1);
}

TEST_P(Wrappers, LbfgsMatchesItsOwnLoopAndRollsBackAnOverflow) {
  const torch::Tensor ours = parameter({-1.2, 1});
  const torch::Tensor theirs = parameter({-1.2, 1});
  const auto valley = [](const torch::Tensor& p) {
    return (1 - p[0]).square() + 10 * (p[1] - p[0].square()).square();
  };
  const auto options = torch::optim::LBFGSOptions(0.2).max_iter(4);
  torch::optim::LBFGS by_hand({theirs}, options);
  torch::optim::LBFGS wrapped({ours}, options);
  EXPECT_TRUE(throws([&] { AMPOptimizer(wrapped, torch::kFloat16); }, "LBFGS"));
  AMPOptimizer optimizer(wrapped, std::nullopt);
  for (const int poisoned_call : {0, 3, 1, 0}) {
    int calls = 0;
    const StepResult result = optimizer.step([&] {
      optimizer.zero_grad();
      torch::Tensor loss = valley(ours) * (++calls == poisoned_call ? kNaN : 1);
      optimizer.backward(loss);
      return loss;
    });
    EXPECT_EQ(result.skipped(), poisoned_call != 0);
    if (poisoned_call == 0) {
      by_hand.step([&] {
        by_hand.zero_grad();
        torch::Tensor loss = valley(theirs);
        loss.backward();
        return loss;
      });
    }
    EXPECT_TRUE(identical(ours, theirs));
  }
}

TEST_P(Wrappers, RefusesBadArguments) {
  torch::nn::Sequential net = small_mlp(device());
  FusedAdam adam(net->parameters());
  const torch::nn::MSELoss mse;
  EXPECT_TRUE(
      throws([&] { initialize(net, adam, mse, torch::kInt32); }, "initialize: dtype is Int"));
  EXPECT_TRUE(throws([&] { initialize(net, adam, mse, {}, {.max_norm = 0}); }, "max_norm is 0"));
  EXPECT_TRUE(throws([&] { initialize(net, adam, mse, {}, {.accumulation_steps = 0}); }, "is 0"));
  EXPECT_TRUE(throws([&] { initialize(torch::nn::Linear(nullptr), adam, mse); }, "empty holder"));
  EXPECT_TRUE(throws([&] { initialize(net, std::shared_ptr<FusedAdam>(), mse); }, "null pointer"));
  AMPOptimizer optimizer(adam);
  EXPECT_TRUE(throws([&] { optimizer.backward(net->forward(x_)); }, "shape [16, 4]"));
  EXPECT_TRUE(throws([&] { optimizer.backward(x_.sum()); }, "no autograd history"));
}

TEST_P(Wrappers, AnotherScalerCanBeAssigned) {
  const torch::Tensor weight = parameter({1});
  AMPOptimizer optimizer(std::make_shared<torch::optim::SGD>(std::vector{weight}, 0.5));
  optimizer.backward(weight.sum());
  optimizer.unscale_();
  GradScaler scaler({.init_scale = 8});
  optimizer.scaler() = scaler;
  optimizer.zero_grad();
  scaler.scale(weight.sum()).backward();
  scaler.unscale_(optimizer.inner());
  optimizer.step();
  EXPECT_TRUE(close(weight, {0.5}));

  AMPOptimizer second(std::make_shared<torch::optim::SGD>(std::vector{weight}, 0.5));
  optimizer.scaler() = second.scaler();
  optimizer.zero_grad();
  second.backward(weight.sum());
  second.step();
  optimizer.step();
  EXPECT_TRUE(close(weight, {-0.5}));
}

}  // namespace
}  // namespace ampengine::test
