// The fused optimizers against an fp64 reference, over seeded shapes, strides, types and options.
#include <random>

#include "optim/optimizer_state.h"
#include "support/fixtures.h"
#include "support/reference_optimizer.h"

namespace ampengine::test {
namespace {

constexpr int kSteps = 100;
constexpr unsigned kSeeds = 8;

std::vector<double> values_of(const torch::Tensor& tensor) {
  const torch::Tensor flat = tensor.detach().to(torch::kCPU, torch::kFloat64).contiguous();
  return {flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel()};
}

/// Whether each |actual - expected| is within `bound(i)`.
testing::AssertionResult within(const torch::Tensor& actual, const std::vector<double>& expected,
                                const auto& bound) {
  const std::vector<double> got = values_of(actual);
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (std::abs(got[i] - expected[i]) <= bound(i)) continue;
    return testing::AssertionFailure() << "element " << i << " is " << got[i] << ", not "
                                       << expected[i] << " within " << bound(i);
  }
  return testing::AssertionSuccess();
}

class Trial {
 public:
  Trial(unsigned seed, bool lamb, torch::Device device) : random_(seed), device_(device) {
    torch::manual_seed(seed);
    reference_.lamb = lamb;
    OptimizerConfig shared;
    if (lamb) shared.max_grad_norm = reference_.max_grad_norm = pick({1.0, 50.0, kInf});
    const std::vector<ParamGroup> groups = {make_group(lamb, seed), make_group(lamb, seed + 2)};
    max_norm_ = pick({20.0, kInf});
    optimizer_ =
        std::make_unique<AMPOptimizer>(get_optimizer(lamb ? "lamb" : "adam", groups, 1, shared),
                                       torch::kFloat16, AMPOptions{.max_norm = max_norm_});
  }

  void run() {
    for (int step = 0; step < kSteps; ++step) {
      SCOPED_TRACE(c10::str("step ", step));
      draw_gradients();
      const double norm = reference_.grad_norm();
      const StepResult result = optimizer_->step();
      reference_.step(max_norm_);
      ASSERT_NEAR(result.grad_norm(), norm, 1e-6 * norm);
      ASSERT_NO_FATAL_FAILURE(check_weights());
    }
    check_moments();
  }

 private:
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  /// Random values that are contiguous, permuted, at an odd offset, or with gaps.
  torch::Tensor draw(torch::IntArrayRef shape, torch::Dtype dtype, double size) {
    torch::Tensor values = (torch::randn(shape, torch::kFloat64) * size).to(device_, dtype);
    switch (pick({0, 0, 1, 2, 3})) {
      case 1:
        return values.transpose(0, -1).contiguous().transpose(0, -1);
      case 2:
        return values.new_empty(values.numel() + 1).slice(0, 1).view(shape).copy_(values);
      case 3:
        return torch::stack({values, values}, -1).select(-1, 1);
      default:
        return values;
    }
  }

  ParamGroup make_group(bool lamb, unsigned turn) {
    const ReferenceOptimizer::Options options{.lr = pick({1e-3, 1e-2}),
                                              .beta1 = pick({0.0, 0.5, 0.9}),
                                              .beta2 = pick({0.9, 0.999}),
                                              .eps = pick({1e-8, 1e-4}),
                                              .decay = pick({0.0, 0.1}),
                                              .bias_correction = pick({true, false}),
                                              .adamw_mode = pick({true, false}),
                                              .grad_averaging = !lamb || pick({true, false}),
                                              .use_nvlamb = lamb && pick({true, false})};
    ParamGroup group{.config = {.lr = options.lr,
                                .betas = std::tuple(options.beta1, options.beta2),
                                .eps = options.eps,
                                .weight_decay = options.decay,
                                .bias_correction = options.bias_correction,
                                .adamw_mode = options.adamw_mode}};
    if (lamb) {
      group.config.grad_averaging = options.grad_averaging;
      group.config.use_nvlamb = options.use_nvlamb;
    }
    // The last shape crosses a chunk; two of them are work for more than one thread.
    const std::vector<std::vector<std::int64_t>> shapes = {
        {},
        {pick<std::int64_t>({1, 7, 8, 9, 15, 16, 17, 33})},
        {pick<std::int64_t>({2, 5}), 1, pick<std::int64_t>({3, 64, 103})},
        pick<std::vector<std::int64_t>>({{8191}, {64, 128}, {3, 2731}, {129, 67}})};
    const std::array types = {torch::kFloat32, torch::kFloat16, torch::kBFloat16, torch::kFloat64};
    for (const auto& shape : shapes) {
      const torch::Tensor weight = draw(shape, types.at(turn++ % 4), 1).detach().requires_grad_();
      group.params.push_back(weight);
      weights_.push_back(weight);
      auto& expected = reference_.parameters.emplace_back();
      expected.options = options;
      expected.w = values_of(weight);
    }
    return group;
  }

  void draw_gradients() {
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      torch::Tensor& grad = weights_[i].mutable_grad() = torch::Tensor();
      std::vector<double>& expected = reference_.parameters[i].g = {};
      if (random_() % 8 == 0) continue;
      grad = draw(weights_[i].sizes(), weights_[i].scalar_type(), pick({0.05, 1.0}));
      expected = values_of(grad);
    }
  }

  // The reference takes up the rounded weights after each step, or their masters, so that errors
  // do not add up. Its moments run free for the whole trial.
  void check_weights() {
    const StateDict state = optimizer_->state_dict();
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      auto& expected = reference_.parameters[i];
      const auto master = state.tensors.find(c10::str("master.", i));
      const torch::Tensor exact = master != state.tensors.end() ? master->second : weights_[i];
      ASSERT_TRUE(identical(weights_[i], exact.to(weights_[i].scalar_type())));
      const torch::Dtype dtype = exact.scalar_type();
      const double arithmetic = dtype == torch::kFloat64 ? 1e-11 : 1e-5;
      const double rounding = epsilon(dtype) / 2 + (dtype == torch::kFloat64 ? 1e-15 : 0x1p-23);
      ASSERT_TRUE(within(exact, expected.w,
                         [&](std::size_t at) {
                           return rounding * std::abs(expected.w[at]) +
                                  arithmetic * expected.move_size[at];
                         }))
          << "weight " << i << ' ' << c10::str(dtype, weights_[i].sizes(), weights_[i].strides());
      expected.w = values_of(exact);
    }
  }

  void check_moments() {
    const StateDict state = optimizer_->state_dict();
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const auto& expected = reference_.parameters[i];
      const std::string prefix = c10::str("state.", i, ".");
      const double error = weights_[i].scalar_type() == torch::kFloat64 ? 1e-12 : 1e-5;

      EXPECT_EQ(state.scalars.at(prefix + "step"), expected.t);
      EXPECT_TRUE(within(state.tensors.at(prefix + "exp_avg"), expected.m,
                         [&](std::size_t at) { return error * expected.m_size[at]; }));
      EXPECT_TRUE(within(state.tensors.at(prefix + "exp_avg_sq"), expected.v,
                         [&](std::size_t at) { return error * expected.v[at]; }));
    }
  }

  std::mt19937 random_;
  torch::Device device_;
  double max_norm_ = kInf;
  std::vector<torch::Tensor> weights_;
  ReferenceOptimizer reference_;
  std::unique_ptr<AMPOptimizer> optimizer_;
};

class Property : public OnKernels {};
AMPENGINE_TEST_ON_ALL_KERNELS(Property);

TEST_P(Property, AdamMatchesFp64) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(c10::str("seed ", seed));
    Trial(seed, /*lamb=*/false, device()).run();
  }
}

TEST_P(Property, LambMatchesFp64) {
  for (unsigned seed = 100; seed < 100 + kSeeds; ++seed) {
    SCOPED_TRACE(c10::str("seed ", seed));
    Trial(seed, /*lamb=*/true, device()).run();
  }
}

TEST_P(Property, AdamMatchesLibTorchsAdamAndAdamW) {
  for (const bool decoupled : {false, true}) {
    const torch::Tensor ours = torch::randn({3, 3001}).to(device()).requires_grad_();
    const torch::Tensor theirs = ours.detach().clone().requires_grad_();
    FusedAdam fused({ours}, {.lr = 1e-2, .weight_decay = 0.1, .adamw_mode = decoupled});
    torch::optim::Adam adam({theirs}, torch::optim::AdamOptions(1e-2).weight_decay(0.1));
    torch::optim::AdamW adamw({theirs}, torch::optim::AdamWOptions(1e-2).weight_decay(0.1));
    for (int step = 0; step < kSteps; ++step) {
      ours.mutable_grad() = theirs.mutable_grad() = torch::randn({3, 3001}).to(device());
      fused.step();
      decoupled ? adamw.step() : adam.step();
    }
    EXPECT_TRUE(close(ours, theirs, 1e-5, 1e-6)) << "decoupled " << decoupled;
  }
}

TEST_P(Property, ResultsDoNotDependOnTheThreadCount) {
  if (GetParam() == "aten") GTEST_SKIP() << "ATen's own sums do depend on it";
  const int threads_before = torch::get_num_threads();
  std::vector<std::vector<torch::Tensor>> results;
  for (const int threads : {1, 2, 5}) {
    torch::set_num_threads(threads);
    torch::manual_seed(3);
    std::vector<torch::Tensor> weights;
    for (const int size : {100'003, 5, 40'000, 8'192}) {
      weights.push_back(torch::randn(size).to(device()).requires_grad_());
      weights.back().mutable_grad() = torch::randn(size).to(device());
    }
    FusedLAMB lamb(weights, {.lr = 0.1});
    lamb.step();
    lamb.step();
    results.push_back(weights);
  }
  torch::set_num_threads(threads_before);
  EXPECT_TRUE(identical(results[1], results[0]));
  EXPECT_TRUE(identical(results[2], results[0]));
}

}  // namespace
}  // namespace ampengine::test
