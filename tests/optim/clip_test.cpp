#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class Clip : public OnKernels {};
AMPENGINE_TEST_ON_ALL_KERNELS(Clip);

TEST_P(Clip, MatchesFp64ForAnyNormAndType) {
  for (const double p : {0.5, 1.0, 2.0, 3.5, kInf}) {
    std::vector<torch::Tensor> parameters;
    std::vector<torch::Tensor> exact;
    for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16, torch::kFloat64}) {
      const torch::Tensor grad = (torch::randn({67, 131}) * 300).to(device(), dtype).t();
      parameters.push_back(torch::zeros_like(grad));
      parameters.back().mutable_grad() = grad;
      exact.push_back(grad.to(torch::kFloat64).clone());
    }
    const auto total = torch::linalg_vector_norm(torch::stack(exact), p).item<double>();
    EXPECT_NEAR(clip_grad_norm_fp32(parameters, total / 3, p), total, total * 1e-5) << p;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      const double rounding = epsilon(parameters[i].scalar_type()) / 2 + 1e-5;
      EXPECT_TRUE(close(parameters[i].grad(), exact[i] / 3, rounding, 0x1p-25)) << p << ' ' << i;
    }
  }
}

TEST_P(Clip, LeavesSmallAndNonFiniteGradientsAlone) {
  const torch::Tensor small = parameter({0, 0}, {3, 4});
  EXPECT_DOUBLE_EQ(clip_grad_norm_fp32(small, 6), 5);
  for (const double p : {1.0, 2.0, kInf}) {
    EXPECT_EQ(clip_grad_norm_fp32({small, parameter({0}, {kInf})}, 1, p), kInf);
    EXPECT_TRUE(std::isnan(clip_grad_norm_fp32({parameter({0}, {kNaN}), small}, 1, p)));
  }
  EXPECT_TRUE(close(small.grad(), {3, 4}, 0));
  EXPECT_EQ(clip_grad_norm_fp32(parameter({1}), 1), 0);
}

TEST_P(Clip, HugeAndTinyGradientsHaveTheirTrueNorm) {
  for (const double p : {2.0, 40.0}) {
    const torch::Tensor huge = parameter(std::vector(25, 0.0), std::vector(25, 3e38));
    const double root = std::pow(25, 1 / p);
    EXPECT_NEAR(clip_grad_norm_fp32(huge, 1e-3, p) / 3e38, root, 1e-5);
    EXPECT_TRUE(close(huge.grad(), std::vector(25, 1e-3 / root)));
  }
  EXPECT_NEAR(clip_grad_norm_fp32(parameter({0, 0}, {3e-30, 4e-30}), 1) / 5e-30, 1, 1e-6);
  EXPECT_NEAR(clip_grad_norm_fp32(parameter({0, 0}, {3e200, 4e200}, torch::kFloat64), 1) / 5e200, 1,
              1e-12);
}

TEST_P(Clip, CountsATiedWeightOnce) {
  const torch::Tensor tied = parameter({0, 0}, {3, 4});
  EXPECT_DOUBLE_EQ(clip_grad_norm_fp32({tied, tied}, 1), 5);
  EXPECT_TRUE(close(tied.grad(), {0.6, 0.8}));
}

TEST_P(Clip, MultipliesSharedGradientMemoryOnce) {
  const torch::Tensor a = parameter({0, 0}, {3, 4});
  const torch::Tensor same = parameter({0, 0});
  const torch::Tensor view = parameter({0, 0});
  const torch::Tensor expanded = parameter({0, 0});
  same.mutable_grad() = a.grad();
  view.mutable_grad() = a.grad().view(2);
  expanded.mutable_grad() = a.grad()[0].expand(2);
  const double total = std::sqrt(3 * 25 + 18);
  EXPECT_NEAR(clip_grad_norm_fp32({a, same, view, expanded}, total / 2), total, 1e-6);
  for (const auto& each : {a, same, view}) EXPECT_TRUE(close(each.grad(), {1.5, 2}));
  EXPECT_TRUE(close(expanded.grad(), {1.5, 1.5}));
}

TEST_P(Clip, RefusesBadArguments) {
  const torch::Tensor weight = parameter({0}, {1});
  EXPECT_TRUE(throws([&] { clip_grad_norm_fp32(weight, 0); }, "max_norm is 0"));
  EXPECT_TRUE(throws([&] { clip_grad_norm_fp32(weight, kNaN); }, "max_norm is nan"));
  EXPECT_TRUE(throws([&] { clip_grad_norm_fp32(weight, 1, -1); }, "norm_type is -1"));
}

}  // namespace
}  // namespace ampengine::test
