// Operators that LibTorch's own CPU autocast leaves to throw. tests/peers/operator_test.py runs all
// of PyTorch's samples.
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class CastPolicies : public testing::TestWithParam<torch::Dtype> {
 protected:
  /// `function` gets a positive definite matrix that 16 bits hold exactly, and an fp32 one.
  static void expect_as_in_fp32(const std::function<Tensor(Tensor, Tensor)>& function,
                                double tolerance = 1e-6) {
    std::vector<Tensor> results;
    std::vector<Tensor> grads;
    for (const torch::Dtype dtype : {torch::kFloat32, GetParam()}) {
      const Tensor leaf = torch::tensor({{2.0, 0.5, 0.25}, {0.5, 3.0, 1.0}, {0.25, 1.0, 4.0}});
      const Tensor other = torch::linspace(0.1, 1.7, 9).view({3, 3});
      leaf.requires_grad_();
      {
        const Autocast scope(torch::kCPU, dtype);
        results.push_back(function(leaf.to(dtype, false, /*copy=*/true), other));
      }
      results.back().backward(torch::ones_like(results.back()));
      grads.push_back(leaf.grad());
    }
    EXPECT_TRUE(close(results[1], results[0], tolerance));
    EXPECT_TRUE(close(grads[1], grads[0], 2 * epsilon(GetParam()), 1e-7));
  }
  const Tensor rows_ = torch::tensor({2, 0, 1}, torch::kInt64);
};
INSTANTIATE_TEST_SUITE_P(, CastPolicies, testing::Values(torch::kBFloat16, torch::kFloat16));

TEST_P(CastPolicies, MixedTypesArePromoted) {
  expect_as_in_fp32([&](auto x, auto y) { return x.index_add(0, rows_, y); });
  expect_as_in_fp32([&](auto x, auto y) { return y.index_put({rows_}, x); });
  expect_as_in_fp32(
      [&](auto x, auto y) { return y.scatter(0, rows_.view({3, 1}).expand({3, 3}), x); });
  expect_as_in_fp32([](auto x, auto y) { return x.lerp(y, 0.3); });
  expect_as_in_fp32([](auto x, auto y) { return x[0].dot(y[0]); });
  expect_as_in_fp32([](auto x, auto y) { return x.mv(y[0]); });
  expect_as_in_fp32([](auto x, auto y) { return torch::linalg_cross(x, y); });
}

TEST_P(CastPolicies, WhatHasNoSixteenBitKernelRunsInFp32) {
  expect_as_in_fp32([](auto x, auto) { return x.det(); });
  expect_as_in_fp32([](auto x, auto) { return x.matrix_exp(); });
  expect_as_in_fp32([](auto x, auto) { return torch::linalg_pinv(x); });
  expect_as_in_fp32([](auto x, auto y) { return torch::linalg_solve_triangular(x, y, true); });
  expect_as_in_fp32([](auto x, auto y) { return x + torch::linalg_matrix_power(y, 3); });
  expect_as_in_fp32([](auto x, auto) { return torch::pdist(x); });
  expect_as_in_fp32([](auto x, auto) { return torch::special::erfcx(x); });
}

TEST_P(CastPolicies, AWrittenTensorKeepsItsTypeAndItsViews) {
  expect_as_in_fp32(
      [&](auto x, auto y) {
        const Tensor view = x.t();
        EXPECT_TRUE(view.index_add_(0, rows_, y).is_same(view));
        return x;
      },
      epsilon(GetParam()));
  expect_as_in_fp32([&](auto x, auto y) { return y.index_add_(0, rows_, x); });

  const Autocast scope(torch::kCPU, GetParam());
  const Tensor x = torch::full({2, 2}, 1.5, GetParam());
  Tensor wide = torch::empty({0});
  EXPECT_TRUE(close(torch::mm_out(wide, x, x).flatten(), {4.5, 4.5, 4.5, 4.5}));
  Tensor narrow = torch::empty({0}, GetParam());
  EXPECT_TRUE(torch::linalg_det_out(narrow, x + torch::eye(2)).is_same(narrow));
  EXPECT_TRUE(identical(narrow, torch::scalar_tensor(4, GetParam())));
}

TEST_P(CastPolicies, WhatLibTorchTakesKeepsItsResult) {
  const Autocast scope(torch::kCPU, GetParam());
  const Tensor small = torch::full({1, 1}, 0x1p-10, GetParam());
  EXPECT_TRUE(close(torch::zeros_like(small).addmm_(small, small, 1, 0x1p20)[0], {1}));
  Tensor sum = torch::empty({0}, GetParam());
  EXPECT_TRUE(close(torch::sum_out(sum, torch::ones({3, 1}), {0}, false, GetParam()), {3}));
  Tensor is_equal = torch::empty({0}, torch::kBool);
  const Tensor tenth = torch::scalar_tensor(0.1);
  EXPECT_TRUE(torch::eq_out(is_equal, tenth.to(GetParam()).view(1), tenth).item<bool>());
}

TEST_P(CastPolicies, AMaskBeyondTheTypesRangeGivesFp32sSoftmax) {
  const Tensor mask = torch::tensor({{0, 1, 0}, {1, 1, 1}, {0, 0, 1}}).to(torch::kBool);
  for (const double low : {-1e9, static_cast<double>(std::numeric_limits<float>::lowest())}) {
    const auto weights = [](const Tensor& scores) { return scores.softmax(1, torch::kFloat32); };
    expect_as_in_fp32([&](auto x, auto y) { return weights(x.masked_fill(mask, low)) * y; });
    expect_as_in_fp32([&](auto x, auto y) { return weights(x.masked_fill_(mask, low)) * y; });
    expect_as_in_fp32([&](auto x, auto y) { return weights(torch::where(mask, low, x)) * y; });
  }
  const Autocast scope(torch::kCPU, GetParam());
  EXPECT_EQ(torch::ones({3, 3}, GetParam()).masked_fill(mask, -kInf).dtype(), GetParam());
}

}  // namespace
}  // namespace ampengine::test
