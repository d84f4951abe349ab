#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class Scaling : public OnKernels {
 protected:
  /// The scale after each step of a run in which 'X' overflows.
  static std::vector<double> scales(const GradScalerOptions& options, const std::string& run) {
    const torch::Tensor weight = parameter({0});
    FusedAdam adam({weight});
    GradScaler scaler(options);
    std::vector<double> seen;
    for (const char step : run) {
      weight.mutable_grad() = tensor({step == 'X' ? kInf : 0});
      EXPECT_EQ(scaler.step(adam).skipped(), step == 'X');
      scaler.update();
      seen.push_back(scaler.get_scale());
    }
    return seen;
  }
};
AMPENGINE_TEST_ON_ALL_KERNELS(Scaling);
using Values = std::vector<double>;

TEST_P(Scaling, GradientsOfALossThatWasNotScaledAreRefused) {
  const torch::Tensor weight = parameter({0});
  torch::optim::SGD sgd({weight}, 1);
  GradScaler scaler;
  weight.sum().backward();
  EXPECT_TRUE(throws<std::logic_error>([&] { scaler.unscale_(sgd); }, "no loss was scaled"));
  EXPECT_TRUE(throws<std::logic_error>([&] { scaler.step(sgd); }, "no loss was scaled"));
  EXPECT_TRUE(close(weight.grad(), {1}));
  sgd.zero_grad();
  scaler.scale(weight.sum()).backward();
  scaler.step(sgd);
  EXPECT_TRUE(close(weight, {-1}));
}

TEST_P(Scaling, FollowsTheUpdateRule) {
  EXPECT_EQ(scales({.init_scale = 16, .growth_interval = 3}, "X.XX...X"),
            (Values{8, 8, 4, 2, 2, 2, 4, 2}));
  EXPECT_EQ(scales({.init_scale = 16, .growth_interval = 3, .hysteresis = 2}, "X.XX...X"),
            (Values{16, 16, 8, 4, 4, 4, 8, 8}));
  EXPECT_EQ(
      scales({.init_scale = 4, .growth_interval = 1, .min_scale = 3, .max_scale = 7}, "XX..."),
      (Values{3, 3, 6, 7, 7}));
  EXPECT_EQ(scales({.init_scale = 8, .growth_interval = 1, .dynamic = false}, "X.."),
            (Values{8, 8, 8}));
  EXPECT_EQ(scales({.growth_interval = 1, .enabled = false}, "X."), (Values{1, 1}));
}

TEST_P(Scaling, TheLargestScaleStaysFinite) {
  EXPECT_EQ(scales({.init_scale = 0x1p127, .growth_interval = 1, .max_scale = 0x1p127}, "..."),
            Values(3, 0x1p127));
}

TEST_P(Scaling, AValueThatOverflowsWhenUnscaledIsSkipped) {
  for (const auto& [dtype, value] : {std::pair{torch::kFloat32, 1e36}, {torch::kFloat16, 100.0}}) {
    const torch::Tensor weight = parameter(Values(20, 1), Values(20, 0), dtype);
    weight.grad()[3] = value;
    FusedAdam adam({weight});
    torch::optim::SGD without_masters({weight}, 1);
    GradScaler scaler({.init_scale = 0x1p-10});
    EXPECT_TRUE(
        (dtype == torch::kFloat32 ? scaler.step(adam) : scaler.step(without_masters)).skipped());
    EXPECT_TRUE(close(weight, Values(20, 1), 0));
  }
}

TEST_P(Scaling, FiniteValuesWhoseSquaresOverflowAreNotSkipped) {
  FusedAdam adam({parameter(Values(16, 0), Values(16, 3e38))});
  const StepResult result = AMPOptimizer(adam, torch::kBFloat16, {.max_norm = 1}).step();
  EXPECT_TRUE(result.stepped());
  EXPECT_NEAR(result.grad_norm() / 12e38, 1, 1e-6);
  EXPECT_TRUE(close(moment(adam, 0), Values(16, 0.025)));
}

TEST_P(Scaling, AFusedStepAfterUnscaleDoesNotUnscaleAgain) {
  const torch::Tensor weight = parameter({0});
  FusedAdam adam({weight});
  GradScaler scaler({.init_scale = 1024});
  scaler.scale(weight.sum()).backward();
  EXPECT_EQ(weight.grad().item<double>(), 1024);
  scaler.unscale_(adam);
  EXPECT_EQ(weight.grad().item<double>(), 1);
  scaler.step(adam);
  EXPECT_TRUE(close(moment(adam, 0), {0.1}));
}

TEST_P(Scaling, AnOverflowSeenByUnscaleSkipsTheStep) {
  for (const bool hidden : {false, true}) {
    const torch::Tensor weight = parameter({1, 2}, {1, 1});
    FusedAdam adam({weight});
    AMPOptimizer optimizer(adam, torch::kFloat16, {.scaler = {.init_scale = 8}});
    optimizer.step();
    const torch::Tensor before = weight.detach().clone();
    weight.mutable_grad() = tensor({1, kInf});
    optimizer.unscale_();
    if (hidden) weight.grad().clamp_(-1, 1);
    EXPECT_TRUE(optimizer.step().skipped());
    EXPECT_TRUE(identical(weight, before));
    EXPECT_TRUE(close(moment(adam, 0), {0.1, 0.1}));
    EXPECT_TRUE(close(moment(adam, 0, "exp_avg_sq"), {0.001, 0.001}));
    EXPECT_EQ(steps_taken(adam, 0), 1);
    EXPECT_EQ(optimizer.scaler().get_scale(), 4);
  }
}

TEST_P(Scaling, AWrapperTakesGradientsThatAreSetByHandForTrueOnes) {
  const AMPOptions options{.max_norm = 1, .scaler = {.init_scale = 1024}};
  const torch::Tensor weight = parameter({0, 0}, {3, 4});
  FusedAdam adam({weight}, {.lr = 0});
  EXPECT_DOUBLE_EQ(AMPOptimizer(adam, torch::kFloat16, options).step().grad_norm(), 5);
  EXPECT_TRUE(close(moment(adam, 0), {0.06, 0.08}));
  torch::optim::SGD sgd({weight}, 1);
  EXPECT_DOUBLE_EQ(AMPOptimizer(sgd, torch::kFloat16, options).step().grad_norm(), 5);
  EXPECT_TRUE(close(weight, {-0.6, -0.8}));
}

TEST_P(Scaling, EachGroupIsUnscaledOnce) {
  const torch::Tensor a = parameter({0}, {1024});
  const torch::Tensor b = parameter({0}, {1024});
  torch::optim::SGD sgd({a}, 1);
  add_param_group(sgd, {.params = {b}});
  GradScaler({.init_scale = 1024}).step(sgd);
  EXPECT_TRUE(close(torch::cat({a, b}), {-1, -1}, 0));
}

TEST_P(Scaling, TwoOptimizersShareOneUpdate) {
  const torch::Tensor a = parameter({0});
  const torch::Tensor b = parameter({0});
  FusedAdam first({a}, {.lr = 0.1});
  torch::optim::SGD second({b}, 1);
  GradScaler scaler({.init_scale = 4, .growth_interval = 1});
  scaler.scale(a.sum()).backward();
  EXPECT_TRUE(scaler.step(first).stepped());
  const StepResult idle = scaler.step(second);
  EXPECT_FALSE(idle.stepped() || idle.skipped());
  scaler.update();
  EXPECT_EQ(scaler.get_scale(), 8);
  EXPECT_TRUE(close(torch::cat({a, b}), {-0.1, 0}));

  a.mutable_grad() = tensor({kNaN});
  b.mutable_grad() = tensor({8});
  EXPECT_TRUE(scaler.step(first).skipped());
  EXPECT_TRUE(scaler.step(second).stepped());
  scaler.update();
  EXPECT_EQ(scaler.get_scale(), 4);
  EXPECT_TRUE(close(torch::cat({a, b}), {-0.1, -1}));
}

TEST_P(Scaling, Bf16WithoutScalingSkipsAndCounts) {
  const torch::Tensor weight = parameter({1, 1}, {0.1, kInf});
  AMPOptimizer optimizer(get_optimizer("adam", {weight}, 0.1), torch::kBFloat16);
  EXPECT_TRUE(optimizer.step().skipped());
  const StateDict state = optimizer.state_dict();
  EXPECT_EQ(state.scalars.at("grad_scaler.skipped_steps"), 1);
  for (const auto& [name, values] : state.tensors) EXPECT_TRUE(close(values, {0, 0})) << name;
  EXPECT_TRUE(close(weight, {1, 1}, 0));
}

TEST_P(Scaling, ANanLossEndsAtTheFloorWithAnErrorThatNamesParameters) {
  torch::nn::Sequential net = small_mlp(device());
  const std::vector<torch::Tensor> before = copies(net->parameters());
  AMPOptimizer optimizer(get_optimizer("adam", net->parameters(), 0.1), torch::kFloat16, {},
                         net.ptr());
  int first_error = 0;
  for (int step = 1; step <= 200; ++step) {
    optimizer.zero_grad();
    optimizer.backward((net->parameters()[0].sum() + net->parameters()[3].sum() * kNaN));
    if (device().is_cuda()) torch::cuda::synchronize();
    const auto step_and_wait = [&] { EXPECT_TRUE(optimizer.step().skipped()); };
    if (throws<std::runtime_error>(step_and_wait, "gradients of 2.bias are") && first_error == 0) {
      first_error = step;
    }
  }
  // 30 steps down from 2^16 to 2^-14, then 100 there. A GPU reports a step later.
  EXPECT_GE(first_error, 130);
  EXPECT_LE(first_error, device().is_cuda() ? 131 : 130);
  EXPECT_EQ(optimizer.scaler().get_scale(), 0x1p-14);
  EXPECT_TRUE(identical(net->parameters(), before));
}

TEST_P(Scaling, SparseGradientsAreUnscaled) {
  const torch::Tensor table = torch::zeros({4, 1}, device()).requires_grad_();
  torch::optim::SGD sgd({table}, 1);
  GradScaler scaler({.init_scale = 1024});
  const torch::Tensor rows = tensor({2, 0, 2}, torch::kInt64);
  scaler.scale(torch::embedding(table, rows, -1, false, /*sparse=*/true).sum()).backward();
  EXPECT_NEAR(scaler.step(sgd).grad_norm(), std::sqrt(5), 1e-6);
  EXPECT_TRUE(close(table, {-1, 0, -2, 0}, 0));
}

TEST_P(Scaling, GradientsThatAutogradAliasedAreUnscaledOnce) {
  const torch::Tensor a = parameter({0, 0});
  const torch::Tensor b = parameter({0, 0});
  torch::optim::SGD sgd({a, b}, 1);
  GradScaler scaler({.init_scale = 1024});
  scaler.scale(((a.view(2) + b.view(2)) * tensor({1, 2})).sum()).backward();
  scaler.step(sgd);
  EXPECT_TRUE(close(torch::cat({a, b}), {-1, -2, -1, -2}, 0));
}

TEST_P(Scaling, A16BitLossIsScaledInFp32) {
  EXPECT_EQ(GradScaler().scale(tensor({3}, torch::kFloat16)).item<double>(), 3 * 65536);
}

TEST_P(Scaling, RefusesCallsOutOfOrder) {
  FusedAdam adam({parameter({0}, {1})});
  GradScaler scaler;
  EXPECT_TRUE(throws<std::logic_error>([&] { scaler.update(); }, "call step() first"));
  scaler.unscale_(adam);
  EXPECT_TRUE(throws<std::logic_error>([&] { scaler.unscale_(adam); }, "already unscaled"));
  scaler.step(adam);
  EXPECT_TRUE(throws<std::logic_error>([&] { scaler.unscale_(adam); }, "after step()"));
  EXPECT_TRUE(throws<std::logic_error>([&] { scaler.step(adam); }, "call update() first"));
  scaler.update();
  EXPECT_TRUE(scaler.step(adam).stepped());
}

TEST_P(Scaling, AWrappersScalerServesOthersBeforeOrAfterItsOwnStep) {
  const torch::Tensor a = parameter({0});
  const torch::Tensor b = parameter({0});
  AMPOptimizer wrapped(get_optimizer("adam", {a}, 0.1), torch::kFloat16,
                       {.scaler = {.growth_interval = 1}});
  torch::optim::SGD other({b}, 1);
  for (const bool before : {true, false}) {
    other.zero_grad();
    wrapped.backward((a + b).sum());
    if (before) wrapped.scaler().step(other);
    wrapped.step();
    if (!before) wrapped.scaler().step(other);
  }
  EXPECT_EQ(b.item<double>(), -2);
}

TEST_P(Scaling, AStepThatThrewDoesNotSpoilTheNextBatch) {
  struct FailsOnce : torch::optim::SGD {
    using SGD::SGD;
    torch::Tensor step(LossClosure closure) override {
      if (std::exchange(fails, false)) throw std::runtime_error("out of memory");
      return SGD::step(closure);
    }
    bool fails = true;
  };
  const torch::Tensor weight = parameter({0});
  FailsOnce sgd({weight}, 1);
  GradScaler scaler;
  scaler.scale(weight.sum()).backward();
  EXPECT_THROW(scaler.step(sgd), std::runtime_error);
  sgd.zero_grad();
  scaler.scale(weight.sum()).backward();
  scaler.step(sgd);
  EXPECT_EQ(weight.item<double>(), -1);
}

TEST(ScalerOptions, AreChecked) {
  const auto refused = [](const GradScalerOptions& options, const char* part) {
    return throws([&] { static_cast<void>(GradScaler(options)); }, part);
  };
  EXPECT_TRUE(refused({.init_scale = 0}, "init_scale is 0"));
  EXPECT_TRUE(refused({.init_scale = 0x1p30}, "max_scale"));
  EXPECT_TRUE(refused({.growth_factor = 1}, "growth_factor is 1"));
  EXPECT_TRUE(refused({.backoff_factor = 1}, "backoff_factor is 1"));
  EXPECT_TRUE(refused({.growth_interval = 0}, "growth_interval is 0"));
  EXPECT_TRUE(refused({.hysteresis = 0}, "hysteresis is 0"));
  EXPECT_TRUE(refused({.max_scale = kInf}, "max_scale is inf"));
}

}  // namespace
}  // namespace ampengine::test
