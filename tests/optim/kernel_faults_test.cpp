// Small inputs that have broken other fused optimizers.
#include <numeric>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class KernelFaults : public OnKernels {
 protected:
  /// One step on `weight` and `grad`, beside LibTorch's Adam on plain fp64 copies.
  static testing::AssertionResult steps_like_adam(const torch::Tensor& weight,
                                                  const torch::Tensor& grad) {
    const torch::Tensor plain =
        weight.detach().to(torch::kCPU, torch::kFloat64).contiguous().clone();
    plain.mutable_grad() = grad.to(torch::kCPU, torch::kFloat64).contiguous();
    weight.mutable_grad() = grad;
    FusedAdam({weight}, {.lr = 0.1}).step();
    torch::optim::Adam({plain}, 0.1).step();
    return close(weight, plain, epsilon(weight.scalar_type()) / 2 + 1e-7, 2e-7);
  }
  static torch::Tensor randn(torch::IntArrayRef shape) { return torch::randn(shape).to(device()); }
};
AMPENGINE_TEST_ON_ALL_KERNELS(KernelFaults);

TEST_P(KernelFaults, AnEmptyTensorAtTheEndDropsNothing) {
  const torch::Tensor first = parameter({0, 0, 0, 0}, {1, 1, 1, 1});
  const torch::Tensor empty = parameter({});
  empty.mutable_grad() = tensor({});
  AMPOptimizer(get_optimizer("adam", {first, empty}, 0.1), std::nullopt).step();
  EXPECT_TRUE(close(first, {-0.1, -0.1, -0.1, -0.1}));
  EXPECT_TRUE(AMPOptimizer(get_optimizer("lamb", {empty}, 0.1), std::nullopt).step().stepped());
}

TEST_P(KernelFaults, EveryLengthAndOffsetStaysInBounds) {
  std::vector<std::int64_t> lengths(70);
  std::iota(lengths.begin(), lengths.end(), 1);
  lengths.push_back(1031);
  for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16}) {
    for (const std::int64_t length : lengths) {
      for (const std::int64_t offset : {0, 1, 3}) {
        const torch::Tensor buffer = randn({length + 20}).to(dtype);
        const torch::Tensor before = buffer.clone();
        const torch::Tensor grad = randn({length + 20}).to(dtype).narrow(0, offset, length);
        SCOPED_TRACE(c10::str(dtype, " length ", length, " offset ", offset));
        ASSERT_TRUE(steps_like_adam(buffer.narrow(0, offset, length).detach(), grad));
        ASSERT_TRUE(identical(buffer.slice(0, 0, offset), before.slice(0, 0, offset)));
        ASSERT_TRUE(identical(buffer.slice(0, offset + length), before.slice(0, offset + length)));
      }
    }
  }
}

TEST_P(KernelFaults, AllOfAMatrixMoves) {
  EXPECT_TRUE(steps_like_adam(randn({3, 100}), randn({3, 100})));
}

TEST_P(KernelFaults, StridesOfWeightAndGradientMayDiffer) {
  EXPECT_TRUE(steps_like_adam(randn({200}).as_strided({2, 1, 100}, {100, 100, 1}),
                              randn({200}).as_strided({2, 1, 100}, {100, 1, 1})));
  EXPECT_TRUE(steps_like_adam(randn({5, 5}), randn({5, 5}).t()));
  EXPECT_TRUE(steps_like_adam(randn({4, 6}), randn({6}).expand({4, 6})));
  EXPECT_TRUE(steps_like_adam(randn({9}), torch::_neg_view(randn({9}))));
  EXPECT_TRUE(steps_like_adam(randn({2, 3, 4, 5}).contiguous(at::MemoryFormat::ChannelsLast),
                              randn({2, 3, 4, 5})));
}

TEST_P(KernelFaults, AWeightWithGapsLeavesThemAlone) {
  const torch::Tensor buffer = randn({7, 2});
  const torch::Tensor gaps = buffer.select(1, 0).clone();
  EXPECT_TRUE(steps_like_adam(buffer.select(1, 1).detach(), randn({7})));
  EXPECT_TRUE(identical(buffer.select(1, 0), gaps));
}

TEST_P(KernelFaults, AWiderGradientIsNotRoundedToTheWeightsType) {
  const torch::Tensor weight = parameter({1}, {}, torch::kFloat16);
  weight.mutable_grad() = tensor({1e-10});
  FusedAdam adam({weight});
  adam.step();
  EXPECT_TRUE(close(moment(adam, 0), {1e-11}));
}

TEST_P(KernelFaults, EachParameterCountsItsOwnSteps) {
  const torch::Tensor a = parameter({0}, {1});
  const torch::Tensor b = parameter({0});
  FusedAdam adam({a, b}, {.lr = 0.1});
  adam.step();
  adam.step();
  EXPECT_EQ(b.item<double>(), 0);
  b.mutable_grad() = tensor({1});
  adam.step();
  EXPECT_TRUE(close(a, {-0.3}));
  EXPECT_TRUE(close(b, {-0.1}));
}

TEST_P(KernelFaults, LambClipsAllGroupsTogether) {
  const torch::Tensor a = parameter({1}, {3});
  FusedLAMB lamb({ParamGroup{.params = {a}}, ParamGroup{.params = {parameter({1}, {4})}}});
  lamb.step();
  EXPECT_TRUE(close(moment(lamb, 0), {0.06}));
  EXPECT_TRUE(close(moment(lamb, 1), {0.08}));
  EXPECT_TRUE(close(a.grad(), {3}, 0));
}

TEST_P(KernelFaults, LambMovesZeroWeights) {
  const torch::Tensor weight = parameter({0, 0, 0, 0}, {1, 1, 1, 1});
  FusedLAMB({weight}, {.lr = 0.1}).step();
  EXPECT_TRUE(close(weight, {-0.1, -0.1, -0.1, -0.1}, 1e-5));
}

TEST_P(KernelFaults, LambSizesItsStepForHugeAndTinyWeights) {
  for (const double size : {1e-30, 1e30}) {
    const torch::Tensor weight = parameter(std::vector(64, size), std::vector(64, 0.1));
    FusedLAMB({weight}, {.lr = 0.25}).step();
    EXPECT_TRUE(close(weight, std::vector(64, 0.75 * size)));
  }
}

TEST_P(KernelFaults, Fp16WeightsSurviveAZeroGradient) {
  const torch::Tensor weight = randn({37}).to(torch::kFloat16);
  const torch::Tensor before = weight.clone();
  weight.mutable_grad() = torch::zeros_like(weight);
  FusedAdam({weight}, {.eps = 1e-8}).step();
  EXPECT_TRUE(identical(weight, before));
}

TEST_P(KernelFaults, AnInfiniteWeightWithoutDecayStaysInfinite) {
  const torch::Tensor mask = parameter(std::vector(19, -kInf), std::vector(19, 0.0));
  FusedAdam({mask}).step();
  EXPECT_TRUE(close(mask, std::vector(19, -kInf)));
}

TEST_P(KernelFaults, AGroupInheritsALearningRateOfZero) {
  const torch::Tensor weight = parameter({2}, {1});
  get_optimizer("adamw", {ParamGroup{.params = {weight}, .config = {.weight_decay = 0.5}}}, 0)
      ->step();
  EXPECT_EQ(weight.item<double>(), 2);
}

TEST_P(KernelFaults, ATiedWeightIsUpdatedOnce) {
  const torch::Tensor weight = parameter({0}, {1});
  FusedAdam adam({weight, weight}, {.lr = 0.1});
  adam.param_groups()[0].params().push_back(weight);
  adam.step();
  EXPECT_TRUE(close(weight, {-0.1}));
}

TEST_P(KernelFaults, AutogradSeesTheWrite) {
  const torch::Tensor weight = parameter({1, 2}, {1, 1});
  const torch::Tensor stale = (weight * weight).sum();
  FusedAdam({weight}).step();
  EXPECT_TRUE(throws<c10::Error>([&] { stale.backward(); }, "modified by an inplace operation"));
}

TEST_P(KernelFaults, StateFollowsAChangeOfMemoryFormatAndType) {
  const torch::Tensor weight = randn({2, 3, 4, 5});
  const torch::Tensor plain = weight.clone();
  FusedAdam fused({weight}, {.lr = 0.1});
  torch::optim::Adam stock({plain}, 0.1);
  for (int step = 0; step < 3; ++step) {
    plain.mutable_grad() = randn({2, 3, 4, 5});
    weight.mutable_grad() = plain.grad().to(weight.scalar_type());
    fused.step();
    stock.step();
    weight.set_data(weight.contiguous(at::MemoryFormat::ChannelsLast).to(torch::kFloat64));
  }
  EXPECT_TRUE(close(weight, plain, 1e-6, 1e-6));
}

// On a GPU, 256 threads add up the chunks' sums, and 256 tensors share a block.
TEST_P(KernelFaults, SumsCoverMoreChunksAndTensorsThanABlockHasThreads) {
  std::vector<torch::Tensor> weights = {randn({600 * 8192 + 5})};
  for (int i = 0; i < 600; ++i) weights.push_back(randn({3}));
  for (const torch::Tensor& weight : weights) weight.mutable_grad() = randn(weight.sizes());
  const auto exact = [](const torch::Tensor& tensor) {
    return tensor.to(torch::kCPU, torch::kFloat64);
  };
  const std::vector<torch::Tensor> before = c10::fmap(weights, exact);
  const std::vector<torch::Tensor> grads = c10::fmap(gradients(weights), exact);
  const auto norm = torch::cat(grads).norm().item<double>();

  constexpr double kEps = 1e-4;
  AMPOptimizer optimizer(get_optimizer("lamb", weights, 0.1, {.eps = kEps, .weight_decay = 0.5}),
                         std::nullopt);
  EXPECT_NEAR(optimizer.step().grad_norm(), norm, 1e-9 * norm);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const torch::Tensor clipped = grads[i] / norm;
    const torch::Tensor direction = clipped / (clipped.abs() + kEps) + 0.5 * before[i];
    ASSERT_TRUE(close(weights[i], before[i] - 0.1 * before[i].norm() / direction.norm() * direction,
                      1e-6, 1e-6))
        << i;
  }

  weights.front().grad()[-1] = kInf;
  weights.back().grad()[0] = kNaN;
  EXPECT_TRUE(optimizer.step().skipped());
  EXPECT_EQ(optimizer.last_overflow(),
            (std::vector<std::string>{"parameter 0 [4915205]", "parameter 600 [3]"}));
}

TEST_P(KernelFaults, ANonFiniteValueIsFoundAnywhere) {
  constexpr std::int64_t kSize = 2 * 8192 + 21;
  for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16, torch::kFloat64}) {
    const torch::Tensor weight = torch::zeros(kSize, torch::dtype(dtype).device(device()));
    AMPOptimizer optimizer(get_optimizer("lamb", {weight}, 0.1), std::nullopt);
    for (const std::int64_t at : {0, 7, 8, 1029, 8191, 8192, 16399, 16400, 16404}) {
      for (const double bad : {kNaN, kInf, -kInf}) {
        (weight.mutable_grad() = torch::ones_like(weight))[at] = bad;
        ASSERT_TRUE(optimizer.step().skipped()) << c10::str(dtype, " ", bad, " at ", at);
      }
    }
    EXPECT_EQ(weight.count_nonzero().item<int>(), 0);
    EXPECT_EQ(steps_taken(optimizer.inner(), 0), 0);
  }
}

}  // namespace
}  // namespace ampengine::test
