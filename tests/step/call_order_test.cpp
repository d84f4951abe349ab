// Calls in another order than the usual loop's. One weight of 1, a true gradient of 0.25, and SGD
// at rate 0.1, both LibTorch's and the fused one.
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using std::logic_error;
using torch::Tensor;

class CallOrder : public OnKernels {
 protected:
  void for_both(const AMPOptions& options, const std::function<void(AMPOptimizer&)>& test,
                torch::Dtype dtype = torch::kFloat16) {
    for (const bool fused : {false, true}) {
      SCOPED_TRACE(fused ? "fused" : "stock");
      weight_ = parameter({1});
      warnings_.clear();
      AMPOptimizer optimizer(sgd({weight_}, 0.1, fused), dtype, options);
      test(optimizer);
    }
  }
  static std::shared_ptr<torch::optim::Optimizer> sgd(const std::vector<Tensor>& weights, double lr,
                                                      bool fused) {
    return fused ? get_optimizer("sgd", weights, lr)
                 : std::make_shared<torch::optim::SGD>(weights, lr);
  }
  [[nodiscard]] Tensor loss() const { return weight_.sum() * 0.25; }
  void whole_step(AMPOptimizer& optimizer) const {
    optimizer.backward(loss());
    optimizer.step();
  }

  Tensor weight_;
};
AMPENGINE_TEST_ON_DEVICES(CallOrder);

TEST_P(CallOrder, ABoolIsRetainGraphAndANumberAWeight) {
  for_both({}, [&](AMPOptimizer& optimizer) {
    const Tensor twice_used = (weight_.square() / 16).sum();
    optimizer.backward(twice_used, true);
    optimizer.backward(twice_used, false);
    optimizer.step();
    EXPECT_TRUE(close(weight_, {0.975}));
    optimizer.zero_grad();
    optimizer.backward(loss(), 0);
    EXPECT_FALSE(optimizer.step().stepped());
  });
}

TEST_P(CallOrder, AWeightAndRetainGraphGoTogether) {
  for_both({}, [&](AMPOptimizer& optimizer) {
    const Tensor twice_used = (weight_.square() / 8).sum();
    optimizer.backward(twice_used, 3, /*retain_graph=*/true);
    optimizer.backward(twice_used, 1, /*retain_graph=*/false);
    optimizer.step();
    EXPECT_TRUE(close(weight_, {0.975}));
  });
}

TEST_P(CallOrder, WhatAUserDoesRightlyByHandGoesThrough) {
  const StepMayWait reads_what_a_plain_backward_left;
  for_both({}, [&](AMPOptimizer& optimizer) {
    optimizer.backward(loss());
    weight_.data().add_(1);
    optimizer.step();
    EXPECT_TRUE(close(weight_, {1.975}));

    loss().backward();  // as for the gradient of an input
    weight_.grad().data().zero_();
    whole_step(optimizer);
    weight_.mutable_grad() = tensor({0.25});
    optimizer.step();
    EXPECT_TRUE(close(weight_, {1.925}));
    EXPECT_EQ(warnings_.size(), 0);
  });
}

TEST_P(CallOrder, ASecondBackwardMayGoOnFromALeafsGradient) {
  for_both({}, [&](AMPOptimizer& optimizer) {
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      const Tensor hidden = weight_ * 0.5;
      const Tensor detached = hidden.detach().requires_grad_();
      optimizer.backward(detached.sum() * 0.5);
      optimizer.backward((hidden * detached.grad()).sum());
      optimizer.step();
    }
    EXPECT_TRUE(close(weight_, {0.95}));
  });
}

TEST_P(CallOrder, AnOptimizerIsNotTakenForAnEarlierOneAtItsAddress) {
  GradScaler scaler;
  weight_ = parameter({1});
  std::optional<FusedSGD> optimizer(std::in_place, std::vector{weight_},
                                    OptimizerConfig{.lr = 0.1});
  scaler.scale(loss()).backward();
  scaler.step(*optimizer);
  scaler.update();
  weight_ = parameter({1});
  optimizer.emplace(std::vector{weight_}, OptimizerConfig{.lr = 0.1});
  loss().backward();
  optimizer->step();
  EXPECT_TRUE(close(weight_, {0.975}));
}

TEST_P(CallOrder, APlainBackwardAmongScaledOnesIsRefused) {
  for_both({}, [&](AMPOptimizer& optimizer) {
    whole_step(optimizer);
    optimizer.zero_grad();
    loss().backward();
    EXPECT_TRUE(throws<logic_error>([&] { optimizer.step(); }, "plain loss.backward()"));
    EXPECT_TRUE(throws<logic_error>([&] { optimizer.backward(loss()); }, "plain loss.backward()"));
    optimizer.zero_grad();
    optimizer.backward(loss());
    loss().backward();  // an auxiliary loss
    EXPECT_TRUE(throws<logic_error>([&] { optimizer.unscale_(); }, "plain loss.backward()"));
    EXPECT_TRUE(close(weight_, {0.975}));
    optimizer.zero_grad();
    whole_step(optimizer);
    EXPECT_TRUE(close(weight_, {0.95}));
  });
}

TEST_P(CallOrder, SoIsOneWhoseKernelWritesTheGradientItself) {
  torch::nn::Linear linear(torch::nn::LinearOptions(8, 8).bias(false));
  linear->to(device());
  const AMPModel model(linear, torch::kFloat16);
  AMPOptimizer optimizer(sgd(linear->parameters(), 0.1, true), torch::kFloat16,
                         {.scaler = {.init_scale = 4}});
  const Tensor x = torch::ones({4, 8}, device());
  optimizer.backward(model(x).sum());
  model(x).sum().backward();
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.step(); }, "plain loss.backward()"));
}

TEST_P(CallOrder, GradientsThatAreNotClearedCountAsWithoutALossScale) {
  for (const std::int64_t interval : {1, 2000}) {
    const AMPOptions options{.scaler = {.growth_interval = interval}};
    for_both(options, [&](AMPOptimizer& optimizer) {
      whole_step(optimizer);
      optimizer.step();
      EXPECT_TRUE(close(weight_, {0.95}));
    });
    for_both(options, [&](AMPOptimizer& optimizer) {
      whole_step(optimizer);
      whole_step(optimizer);
      EXPECT_TRUE(close(weight_, {0.925}));
    });
  }
}

TEST_P(CallOrder, ButCannotJoinAWindow) {
  for_both(
      {.accumulation_steps = 2},
      [&](AMPOptimizer& optimizer) {
        whole_step(optimizer);
        whole_step(optimizer);
        EXPECT_TRUE(throws<logic_error>([&] { whole_step(optimizer); }, "call zero_grad() first"));
        weight_.grad().data().zero_();
        whole_step(optimizer);
        weight_.grad().zero_();
        EXPECT_TRUE(throws<logic_error>([&] { whole_step(optimizer); }, "gradients were cleared"));
        EXPECT_TRUE(close(weight_, {0.975}));
      },
      torch::kBFloat16);
}

TEST_P(CallOrder, TheScaleMayChangeBetweenBackwardAndStep) {
  for_both({}, [&](AMPOptimizer& optimizer) {
    optimizer.backward(loss());
    optimizer.scaler() = GradScaler({.init_scale = 8});
    optimizer.step();
    EXPECT_TRUE(close(weight_, {0.975}));
  });
  for_both({}, [&](AMPOptimizer& optimizer) {
    optimizer.backward(loss());
    optimizer.scaler().load_state_dict(GradScaler({.init_scale = 8}).state_dict());
    optimizer.step();
    EXPECT_TRUE(close(weight_, {0.975}));
  });
}

TEST_P(CallOrder, ABackwardThatFailsHalfWayDropsItsWindow) {
  for (const bool half_way : {true, false}) {
    const Tensor a = parameter({0});
    const Tensor b = parameter({0});
    AMPOptimizer optimizer(sgd({a, b}, 1, false), std::nullopt, {.accumulation_steps = 2});
    const auto batch = [&](double slope, bool fails) {
      optimizer.zero_grad();
      const Tensor late = a * slope;
      const Tensor sum = (late + b * slope).sum();
      if (fails)
        (half_way ? late : sum).register_hook([](const Tensor&) { throw std::bad_alloc(); });
      optimizer.backward(sum);
      optimizer.step();
    };
    warnings_.clear();
    batch(2, false);
    EXPECT_THROW(batch(4, true), std::bad_alloc);
    batch(4, false);
    EXPECT_EQ(warnings_.size(), half_way ? 1 : 0);
    if (half_way) batch(2, false);
    EXPECT_TRUE(close(torch::cat({a, b}), {-3, -3}));
  }
}

}  // namespace
}  // namespace ampengine::test
