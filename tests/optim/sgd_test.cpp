#include "optim/one_state.h"

namespace ampengine::test {
namespace {

class Sgd : public OneState {};
AMPENGINE_TEST_ON_ALL_KERNELS(Sgd);

struct SgdCase {
  double momentum, decay;
  bool nesterov;

  [[nodiscard]] OptimizerConfig config() const {
    return {.weight_decay = decay, .momentum = momentum, .nesterov = nesterov};
  }
};
constexpr std::array<SgdCase, 4> kSgdCases = {
    {{0, 0, false}, {0, 0.1, false}, {0.9, 0, false}, {0.5, 0.1, true}}};

TEST_P(Sgd, MatchesFp64) {
  for (const SgdCase& each : kSgdCases) {
    follow("sgd", each.config(), each.momentum != 0 ? "momentum_buffer" : nullptr,
           [&](const auto& w, const auto& m, const auto& grad, double lr) {
             const torch::Tensor g = grad + each.decay * w;
             const torch::Tensor buffer = each.momentum * m + g;
             return Expected{w - lr * (each.nesterov ? g + each.momentum * buffer : buffer),
                             buffer};
           });
  }
}

TEST_P(Sgd, MatchesLibTorchs) {
  for (const SgdCase& each : kSgdCases) {
    const torch::Tensor ours = torch::randn({3, 3001}).to(device()).requires_grad_();
    const torch::Tensor theirs = ours.detach().clone().requires_grad_();
    const auto fused = get_optimizer("SGD", {ours}, 0.01, each.config());
    torch::optim::SGD stock({theirs}, torch::optim::SGDOptions(0.01)
                                          .momentum(each.momentum)
                                          .weight_decay(each.decay)
                                          .nesterov(each.nesterov));
    for (int step = 0; step < 50; ++step) {
      ours.mutable_grad() = theirs.mutable_grad() = torch::randn({3, 3001}).to(device());
      fused->step();
      stock.step();
    }
    EXPECT_TRUE(close(ours, theirs, 1e-5, 1e-6)) << each.momentum << ' ' << each.decay;
  }
}

TEST_P(Sgd, ResumesBitForBit) {
  for (const SgdCase& each : kSgdCases) expect_exact_resume("sgd", each.config());
}

TEST_P(Sgd, MomentumCanBeSwitchedOnLaterAndASkipChangesNothing) {
  const torch::Tensor weight = parameter({1}, {1});
  FusedSGD sgd({weight}, {.lr = 0.25});
  AMPOptimizer optimizer(sgd, std::nullopt);
  optimizer.step();
  sgd.configure(0, {.momentum = 0.5});
  optimizer.load_state_dict(optimizer.state_dict());  // which has a momentum, and no buffer yet
  optimizer.step();
  weight.grad().fill_(kInf);
  EXPECT_TRUE(optimizer.step().skipped());
  weight.grad().fill_(1);
  optimizer.step();
  EXPECT_TRUE(close(weight, {1 - 0.25 * (1 + 1 + 1.5)}));
}

TEST_P(Sgd, HasLibTorchsDefaultsAndRefusesWhatItLacks) {
  const std::vector weights = {parameter({1})};
  const OptimizerConfig defaults = FusedSGD(weights).config();
  EXPECT_EQ(defaults.momentum, 0);
  EXPECT_EQ(defaults.nesterov, false);
  EXPECT_EQ(defaults.weight_decay, 0);
  EXPECT_FALSE(defaults.betas || defaults.eps);
  EXPECT_TRUE(throws([&] { FusedSGD(weights, {.nesterov = true}); }, "momentum is 0"));
  EXPECT_TRUE(throws([&] { FusedSGD(weights, {.momentum = -1}); }, "momentum is -1"));
  EXPECT_TRUE(throws([&] { FusedSGD(weights, {.betas = {0.9, 0.9}}); }, "betas is one of Adam's"));
  EXPECT_TRUE(throws([&] { FusedSGD(weights, {.compact_state = true}); }, "not of SGD"));
}

}  // namespace
}  // namespace ampengine::test
