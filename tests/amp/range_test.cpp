// Values that do not fit 16 bits.
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class Range : public OnKernels {};
AMPENGINE_TEST_ON_DEVICES(Range);

TEST_P(Range, Fp16ResultsThatCanOverflowAreFp32) {
  const Tensor weight = torch::full({4, 1}, 300.0, device()).requires_grad_();
  std::optional<Autocast> scope(std::in_place, device(), torch::kFloat16);
  const Tensor y = torch::linear(torch::ones({1, 1}, device()), weight);
  ASSERT_EQ(y.scalar_type(), torch::kFloat16);
  EXPECT_TRUE(close(y * (y.pow(2).mean(-1, true) + 1e-6).rsqrt(), {1, 1, 1, 1}));
  EXPECT_TRUE(close((y / 10).exp().mean(), {std::exp(30.0)}));
  EXPECT_TRUE(close((y * 200).sum(), {240'000}));
  EXPECT_TRUE(close((y * 200).cumsum(1), {60'000, 120'000, 180'000, 240'000}));
  EXPECT_TRUE(close((y * 200).norm(), {120'000}));
  EXPECT_TRUE(close(torch::cosine_similarity(y * 200, y * 200), {1}));
  EXPECT_EQ(y.sum(torch::kFloat16).scalar_type(), torch::kFloat16);
  const Tensor error = (y - 1).square().mean();
  EXPECT_TRUE(close(error, {299.0 * 299}));
  scope.reset();
  error.backward();
  EXPECT_TRUE(close(weight.grad(), {149.5, 149.5, 149.5, 149.5}));
  EXPECT_EQ(y.square().scalar_type(), torch::kFloat16);
}

TEST_P(Range, OnTheCpuAWidenedResultStillFitsBesideFp16) {
  const Tensor x = torch::zeros({3}, torch::kFloat16);
  const Tensor places = torch::tensor({1, 1, 2}, torch::kInt64);
  const Autocast scope(torch::kCPU, torch::kFloat16);
  const Tensor sums = torch::tensor({0, 2, 1}, torch::kFloat16);
  EXPECT_TRUE(identical(x.clone().index_add_(0, places, x.exp()), sums));
  EXPECT_TRUE(identical(x.clone().scatter_add_(0, places, x.exp()), sums));
  EXPECT_TRUE(identical(x.clone().index_put_({places}, x.exp(), true), sums));
  EXPECT_TRUE(close(x.index_add(0, places, x.exp()), sums, 0));
  EXPECT_TRUE(close(sums.dot(x.exp()), {3}));
  EXPECT_TRUE(close(torch::inner(sums, x.exp()), {3}));
  EXPECT_TRUE(close(torch::meshgrid({sums, x.exp()}, "ij")[1].sum(), {9}));
  EXPECT_TRUE(close(torch::group_norm(x.exp().view({1, 3}), 1, sums, sums), {0, 2, 1}));
  const Autocast wide_range(torch::kCPU, torch::kBFloat16);
  EXPECT_EQ(x.to(torch::kBFloat16).exp().scalar_type(), torch::kBFloat16);
}

TEST_P(Range, ArgumentsReachASixteenBitModelWhole) {
  const Tensor argument = tensor({998.5, 1e5, std::numeric_limits<float>::lowest()});
  for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
    EXPECT_TRUE(
        identical(NaiveAMPModel(torch::nn::Identity(), {.dtype = dtype})(argument), argument));
    const NaiveAMPModel casts(torch::nn::Identity(), {.dtype = dtype, .cast_inputs = true});
    EXPECT_TRUE(identical(casts(argument), argument.to(dtype).to(torch::kFloat32)));
  }
}

}  // namespace
}  // namespace ampengine::test
