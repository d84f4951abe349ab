#include "support/fixtures.h"

namespace ampengine::test {
namespace {

void expect_factors(const Schedule& schedule, const std::vector<double>& expected) {
  for (std::int64_t t = 0; t < std::ssize(expected); ++t) {
    EXPECT_NEAR(schedule.factor(t), expected[t], 1e-12) << "step " << t;
  }
}

TEST(Schedules, FollowTheirFormulas) {
  expect_factors(linear_schedule(3, 7), {0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25, 0, 0});
  expect_factors(cosine_schedule(1, 4, 0.2), {0.5, 1, 0.8, 0.4, 0.2, 0.2});
  expect_factors(cosine_schedule(3, 2), {0.25, 0.5, 0.75, 1, 1});
  expect_factors(linear_schedule(0, 0), {1, 1});
  EXPECT_TRUE(throws([] { linear_schedule(-1, 5); }, "warmup_steps is -1"));
  EXPECT_TRUE(throws([] { cosine_schedule(1, 5, 2); }, "floor is 2"));
}

class Attached : public OnKernels {};
AMPENGINE_TEST_ON(Attached, "cpu", "grid", "cuda");

// With a constant gradient of 1, both Adam and SGD move a weight by the learning rate.
TEST_P(Attached, WaitsOnASkippedStep) {
  for (const bool fused : {true, false}) {
    const torch::Tensor weight = parameter({0});
    torch::optim::SGD sgd({weight}, 0.1);
    FusedAdam adam({weight}, {.lr = 0.1});
    AMPOptimizer optimizer(fused ? detail::OptimizerRef(adam) : sgd, torch::kBFloat16);
    optimizer.set_schedule(cosine_schedule(1, 4, 0.2));
    double expected = 0;
    for (const double lr : {0.05, 0.1, 0.08, 0.04, 0.02}) {
      weight.mutable_grad() = tensor({kInf});
      EXPECT_TRUE(optimizer.step().skipped());
      EXPECT_NEAR(optimizer.learning_rate(), lr, 1e-12);
      weight.mutable_grad() = tensor({1});
      EXPECT_TRUE(optimizer.step().stepped());
      EXPECT_TRUE(close(weight, {expected -= lr}));
      EXPECT_EQ(optimizer.inner().param_groups()[0].options().get_lr(), 0.1);
    }
  }
}

TEST_P(Attached, KeepsItsPositionUnlessGivenOne) {
  AMPOptimizer optimizer(get_optimizer("adam", {parameter({0}, {1})}, 1), std::nullopt);
  optimizer.set_schedule(linear_schedule(0, 10), 4);
  optimizer.step();
  optimizer.set_schedule(linear_schedule(0, 20));
  EXPECT_DOUBLE_EQ(optimizer.learning_rate(), 0.75);
}

}  // namespace
}  // namespace ampengine::test
