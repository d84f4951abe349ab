#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class Accumulation : public OnKernels {
 protected:
  /// Plain descent at rate 1 from 0, so that the weight is minus the sum of the applied gradients.
  AMPOptimizer descent(std::int64_t steps, torch::Dtype dtype = torch::kFloat32,
                       torch::Dtype weights = torch::kFloat32) {
    weight_ = parameter({0}, {}, weights);
    return AMPOptimizer(std::make_shared<torch::optim::SGD>(std::vector{weight_}, 1), dtype,
                        {.accumulation_steps = steps, .scaler = {.init_scale = 1024}});
  }
  [[nodiscard]] Tensor loss(double slope) const { return weight_.sum(torch::kFloat32) * slope; }
  StepResult batch(AMPOptimizer& optimizer, double slope, std::optional<double> weight = {}) const {
    optimizer.zero_grad();
    weight ? optimizer.backward(loss(slope), *weight) : optimizer.backward(loss(slope));
    return optimizer.step();
  }

  Tensor weight_;
};
AMPENGINE_TEST_ON_DEVICES(Accumulation);

TEST_P(Accumulation, GivesTheJoinedBatchsUpdate) {
  const Tensor x = torch::randn({24, 8}, device());
  const Tensor y = torch::randn({24, 4}, device());
  for (const bool fused : {true, false}) {
    const auto train = [&](const std::vector<std::int64_t>& rows, bool weighted) {
      auto net = small_mlp(device());
      const std::shared_ptr<torch::optim::Optimizer> inner =
          fused ? get_optimizer("adamw", net->parameters(), 1e-2, {.eps = 1e-3})
                : std::make_shared<torch::optim::SGD>(net->parameters(), 0.1);
      auto [model, optimizer, criterion] =
          initialize(net, inner, torch::nn::MSELoss(), std::nullopt,
                     {.max_norm = 0.3, .accumulation_steps = std::ssize(rows)});
      optimizer.set_schedule(linear_schedule(2, 10));
      std::vector<double> norms;
      for (std::size_t i = 0; i < 3 * rows.size(); ++i) {
        const std::size_t piece = i % rows.size();
        optimizer.zero_grad(i % 2 == 0);
        const Tensor mean = criterion(model(x.split(rows)[piece]), y.split(rows)[piece]);
        weighted ? optimizer.backward(mean, static_cast<double>(rows[piece]))
                 : optimizer.backward(mean);
        const StepResult result = optimizer.step();
        EXPECT_EQ(result.stepped(), piece + 1 == rows.size());
        EXPECT_FALSE(result.skipped());
        if (result.stepped()) norms.push_back(result.grad_norm());
      }
      return torch::cat({torch::nn::utils::parameters_to_vector(net->parameters()), tensor(norms)});
    };
    const Tensor joined = train({24}, false);
    EXPECT_TRUE(close(train({8, 8, 8}, false), joined, 4 * epsilon(torch::kFloat32), 4e-8));
    EXPECT_TRUE(close(train({1, 3, 18, 2}, true), joined, 4 * epsilon(torch::kFloat32), 4e-8));
  }
}

TEST_P(Accumulation, WeightsMakeItAMeanOverTokens) {
  for (const auto dtype : {torch::kFloat32, torch::kFloat16}) {
    // A count of three million must not overflow fp16 gradients.
    for (const double count : {1.0, 0x1p20}) {
      AMPOptimizer optimizer = descent(3, dtype, dtype);
      batch(optimizer, 4, count);
      batch(optimizer, kNaN, 0);
      EXPECT_EQ(batch(optimizer, 0, 3 * count).grad_norm(), 1);
      EXPECT_TRUE(close(weight_, {-1}));
    }
  }
  AMPOptimizer optimizer = descent(1);
  EXPECT_FALSE(batch(optimizer, kNaN, 0).stepped());
  optimizer.backward(loss(4), 1);
  optimizer.backward(loss(0), 3);
  EXPECT_EQ(optimizer.step().grad_norm(), 1);
}

TEST_P(Accumulation, FlushEndsAShortWindow) {
  for (const bool unscale : {false, true}) {
    AMPOptimizer optimizer = descent(4, torch::kFloat16);
    for (int i = 1; i <= 10; ++i) EXPECT_EQ(batch(optimizer, 3).grad_norm(), i % 4 == 0 ? 3 : 0);
    if (unscale) {
      optimizer.unscale_();
      EXPECT_TRUE(close(weight_.grad(), {3}));
    }
    EXPECT_EQ(optimizer.flush().grad_norm(), 3);
    EXPECT_FALSE(optimizer.flush().stepped());
    EXPECT_TRUE(close(weight_, {-9}));
  }
}

TEST_P(Accumulation, SeveralBackwardCallsAreOneBatch) {
  AMPOptimizer optimizer = descent(2);
  optimizer.backward(loss(1));
  optimizer.backward(loss(2));
  optimizer.step();
  EXPECT_EQ(batch(optimizer, 5).grad_norm(), 4);
}

TEST_P(Accumulation, SixteenBitGradientsAddUpInFp32) {
  AMPOptimizer optimizer = descent(257, torch::kBFloat16, torch::kBFloat16);
  batch(optimizer, 1);
  for (int i = 0; i < 255; ++i) batch(optimizer, 0x1p-9);
  // The mean is held in `.grad`, and so rounded to fp32.
  EXPECT_FLOAT_EQ(batch(optimizer, 0x1p-9).grad_norm(), 1.5 / 257);
}

TEST_P(Accumulation, AnOverflowSkipsItsWindowOnce) {
  AMPOptimizer optimizer = descent(2, torch::kFloat16);
  optimizer.set_schedule(linear_schedule(3, 9));
  EXPECT_FALSE(batch(optimizer, kInf).skipped());
  EXPECT_TRUE(batch(optimizer, 1).skipped());
  EXPECT_EQ(optimizer.scaler().get_scale(), 512);
  batch(optimizer, 1);
  batch(optimizer, 3);
  EXPECT_TRUE(close(weight_, {-2 * 0.25}));
  EXPECT_EQ(optimizer.learning_rate(), 0.5);
}

TEST_P(Accumulation, AnOpenWindowIsSavedEvenIntoAnotherPrecision) {
  AMPOptimizer first = descent(2, torch::kFloat16);
  batch(first, 4, 1);
  const StateDict state = first.state_dict();
  for (const auto dtype : {torch::kFloat16, torch::kBFloat16}) {
    AMPOptimizer second = descent(2, dtype);
    batch(second, 100, 7);
    second.load_state_dict(state);
    EXPECT_EQ(batch(second, 8, 3).grad_norm(), 7);
  }
}

TEST_P(Accumulation, CallsOutOfOrderAreRefusedAndLoseNothing) {
  using std::logic_error;
  AMPOptimizer optimizer = descent(3);
  optimizer.backward(loss(1));
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.unscale_(); }, "does not end the accumulation"));
  optimizer.step();
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.backward(loss(1), 2); }, "with and without"));
  EXPECT_TRUE(throws([&] { optimizer.backward(loss(1), -1); }, "the weight is -1"));
  EXPECT_TRUE(throws([&] { optimizer.backward(loss(1), kNaN); }, "the weight is nan"));
  optimizer.backward(loss(2));
  EXPECT_TRUE(
      throws<logic_error>([&] { static_cast<void>(optimizer.state_dict()); }, "save after step()"));
  optimizer.step();
  optimizer.backward(loss(6));
  optimizer.unscale_();
  EXPECT_EQ(optimizer.step().grad_norm(), 3);

  batch(optimizer, 1);
  weight_.grad().add_(1);
  EXPECT_TRUE(throws<logic_error>([&] { optimizer.step(); }, "changed by hand"));
  optimizer.inner().zero_grad();
  EXPECT_TRUE(throws<logic_error>([&] { batch(optimizer, 1); }, "gradients were cleared"));

  torch::optim::LBFGS lbfgs({weight_});
  EXPECT_TRUE(throws([&] { AMPOptimizer(lbfgs, std::nullopt, {.accumulation_steps = 2}); },
                     "LBFGS needs the whole loss"));
}

}  // namespace
}  // namespace ampengine::test
