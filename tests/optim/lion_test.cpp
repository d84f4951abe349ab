#include "optim/one_state.h"

namespace ampengine::test {
namespace {

class Lion : public OneState {};
AMPENGINE_TEST_ON_ALL_KERNELS(Lion);

TEST_P(Lion, MatchesFp64) {
  // The first case has the defaults.
  for (const OptimizerConfig& config :
       {OptimizerConfig(), OptimizerConfig{.betas = {0.5, 0.25}, .weight_decay = 0.3}}) {
    const std::tuple betas = config.betas.value_or(std::tuple(0.9, 0.99));
    follow("lion", config, "exp_avg", [&](const auto& w, const auto& m, const auto& g, double lr) {
      const auto [b1, b2] = betas;
      const torch::Tensor blend = b1 * m + (1 - b1) * g;
      return Expected{.weight = w - lr * (blend.sign() + config.weight_decay.value_or(0) * w),
                      .state = b2 * m + (1 - b2) * g,
                      .undecided = blend.abs() < 1e-6 * (m.abs() + g.abs())};
    });
  }
}

TEST_P(Lion, ZeroMovesNothingATinyGradientAWholeStepAndANaNShows) {
  const torch::Tensor weight = tensor({1, 1, 1, 1, -kInf}).repeat({7}).requires_grad_();
  weight.mutable_grad() = tensor({0, 1e-30, -1e-30, kNaN, 1}).repeat({7});
  FusedLion({weight}, {.lr = 0.25}).step();
  EXPECT_TRUE(close(weight.nan_to_num(9, 8, 7), tensor({1, 0.75, 1.25, 9, 7}).repeat({7}), 0));
}

TEST_P(Lion, ResumesBitForBit) { expect_exact_resume("Lion", {.weight_decay = 0.1}); }

TEST_P(Lion, AFileOfAnotherOptimizerIsRefusedByName) {
  const auto net = std::make_shared<TiedNet>(device());
  save_checkpoint(file_, 0, net, get_optimizer("sgd", net->parameters(), 0.1));
  const auto lion = get_optimizer("lion", net->parameters(), 0.1);
  EXPECT_TRUE(throws<std::runtime_error>([&] { load_checkpoint(file_, net, lion); },
                                         "state of FusedSGD, not of FusedLion"));
}

TEST_P(Lion, RefusesAdamsOtherOptionsAndItsState) {
  const std::vector weights = {parameter({1}, {1})};
  EXPECT_TRUE(throws([&] { FusedLion(weights, {.eps = 1e-8}); }, "not of Lion"));
  AMPOptimizer adam(get_optimizer("adam", weights, 0.1), std::nullopt);
  adam.step();
  AMPOptimizer lion(get_optimizer("lion", weights, 0.1), std::nullopt);
  EXPECT_TRUE(throws([&] { lion.load_state_dict(adam.state_dict()); }, "exp_avg_sq"));
}

}  // namespace
}  // namespace ampengine::test
