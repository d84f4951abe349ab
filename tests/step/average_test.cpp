#include "io/support.h"

namespace ampengine::test {
namespace {

class Average : public OnKernels {
 protected:
  /// The master if there is one, and else the weight.
  static torch::Tensor exact(const AMPOptimizer& optimizer, const torch::Tensor& weight) {
    const StateDict state = optimizer.state_dict();
    return in_fp64(state.tensors.contains("master.0") ? state.tensors.at("master.0") : weight);
  }
  static torch::Tensor average(const AMPOptimizer& optimizer) {
    return optimizer.state_dict().tensors.at("average.0");
  }

  const StepMayWait stock_optimizers_wait_;
};
AMPENGINE_TEST_ON_ALL_KERNELS(Average);

TEST_P(Average, MatchesFp64OverAThousandStepsWithBf16Weights) {
  const torch::Tensor weight = torch::randn({75}).to(device(), torch::kBFloat16).requires_grad_();
  NaiveAMPOptimizer optimizer(get_optimizer("adamw", {weight}, 1e-3), {.dtype = torch::kBFloat16});
  optimizer.track_average(0.999);
  torch::Tensor want = in_fp64(weight);
  for (int step = 0; step < 1000; ++step) {
    weight.mutable_grad() = torch::randn({75}).add_(0.5).to(weight.options());
    optimizer.step();
    want = 0.999 * want + 0.001 * exact(optimizer, weight);
  }
  EXPECT_TRUE(close(average(optimizer), want, 0, 1e-5));
}

TEST_P(Average, FollowsEveryOptimizerAlsoWithoutAGradientButNotOnASkip) {
  for (const std::string name : {"adam", "compact", "lamb", "lion", "muon", "sgd", "stock"}) {
    for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kFloat64}) {
      // Past a chunk, not a whole number of vectors, and not contiguous.
      const torch::Tensor weight =
          torch::randn({5, 1709}).to(device(), dtype).t().detach().requires_grad_();
      const torch::Tensor other = parameter({1}, {1});
      const std::shared_ptr<torch::optim::Optimizer> inner =
          name == "stock"     ? std::make_shared<torch::optim::SGD>(std::vector{weight}, 0.1)
          : name == "compact" ? get_optimizer("adam", {weight}, 0.1, {.compact_state = true})
          : name == "muon"    ? get_optimizer(name, {weight}, 0.1, {.use_muon = true})
                              : get_optimizer(name, {weight}, 0.1);
      add_param_group(
          inner, {.params = {other},
                  .config = {.use_muon = name == "muon" ? std::optional(false) : std::nullopt}});
      NaiveAMPOptimizer optimizer(inner, {.dtype = torch::kBFloat16});
      optimizer.track_average(0.5);
      torch::Tensor want = in_fp64(weight);
      for (const char kind : std::string("uunxnXu")) {  // update, no gradient, overflow, both
        weight.mutable_grad() = kind == 'u' || kind == 'x'
                                    ? torch::randn({1709, 5}).to(weight.options())
                                    : torch::Tensor();
        other.mutable_grad() = tensor({kind == 'x' || kind == 'X' ? kInf : 1});
        if (optimizer.step().stepped()) want = (want + exact(optimizer, weight)) / 2;
      }
      EXPECT_EQ(optimizer.skipped_steps(), 2);
      EXPECT_TRUE(
          close(average(optimizer), want, 0, 2 * epsilon(average(optimizer).scalar_type()) * 4))
          << name << dtype;
    }
  }
}

TEST_P(Average, AScopeShowsItAndChangesNothingAndACheckpointHoldsIt) {
  const auto wrap = [] {
    const torch::nn::Sequential net = small_mlp(device());
    return convert_to_naive_amp(net, get_optimizer("adamw", net->parameters(), 0.01),
                                {.dtype = torch::kBFloat16});
  };
  const auto train = [](const auto& model, AMPOptimizer optimizer) {
    optimizer.zero_grad();
    optimizer.backward(model(torch::ones({2, 8}, device())).sin().sum());
    optimizer.step();
  };
  auto [model, optimizer] = wrap();
  auto [other, resumed] = wrap();
  EXPECT_TRUE(throws<std::logic_error>([&, o = optimizer] { const AverageScope scope(o); },
                                       "track_average"));
  EXPECT_TRUE(throws([o = optimizer]() mutable { o.track_average(1); }, "decay is 1"));
  optimizer.track_average(0.9);
  for (int step = 0; step < 3; ++step) train(model, optimizer);
  std::stringstream file;
  save_checkpoint(file, 0, model, optimizer);
  const torch::Tensor want = average(optimizer).to(torch::kBFloat16);
  EXPECT_FALSE(identical(model.parameters()[0], want));
  {
    const AverageScope scope(optimizer);
    EXPECT_TRUE(identical(model.parameters()[0], want));
    EXPECT_TRUE(throws<std::logic_error>([o = optimizer]() mutable { o.step(); },
                                         "inside an AverageScope"));
    EXPECT_TRUE(throws<std::logic_error>(
        [m = model, o = optimizer] { save_checkpoint(std::stringstream(), 0, m, o); },
        "inside an AverageScope"));
  }
  load_checkpoint(file, other, resumed);
  train(model, optimizer);
  train(other, resumed);
  EXPECT_TRUE(identical(resumed.state_dict(), optimizer.state_dict()));
}

}  // namespace
}  // namespace ampengine::test
