#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class Gelu : public OnKernels {};
AMPENGINE_TEST_ON_CPU_SETS(Gelu);

TEST_P(Gelu, MatchesFp64ForwardAndBackward) {
  for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16}) {
    for (const std::int64_t size : {0, 1, 7, 17, 8193, 40'001}) {
      const torch::Tensor x = (torch::randn({size, 2}) * 4).to(dtype).t().requires_grad_();
      const torch::Tensor wide = x.detach().to(torch::kFloat64).requires_grad_();
      const torch::Tensor upstream = torch::randn({size}).to(dtype).expand({2, size});
      const torch::Tensor y = gelu_tanh(x);
      const torch::Tensor exact = torch::gelu(wide, "tanh");
      y.backward(upstream);
      exact.backward(upstream.to(torch::kFloat64));
      EXPECT_EQ(y.scalar_type(), dtype);
      EXPECT_TRUE(close(y, exact, epsilon(dtype) / 2 + 4e-7, 1e-7)) << size;
      EXPECT_TRUE(close(x.grad(), wide.grad(), epsilon(dtype) / 2 + 4e-7, 3e-7)) << size;
    }
  }
}

TEST_P(Gelu, PassesOverflowOn) {
  const torch::Tensor x = parameter({-1e10, -100, 0, 100, 1e10, kInf, -kInf, kNaN});
  const torch::Tensor y = gelu_tanh(x);
  y.sum().backward();
  EXPECT_TRUE(close(y.slice(0, 0, 5), {0, 0, 0, 100, 1e10}));
  EXPECT_TRUE(close(x.grad().slice(0, 0, 5), {0, 0, 0.5, 1, 1}));
  EXPECT_FALSE(y.slice(0, 5).isfinite().any().item<bool>());
  EXPECT_FALSE(x.grad().slice(0, 5).isfinite().any().item<bool>());
}

TEST_P(Gelu, CanBeDifferentiatedTwice) {
  const torch::Tensor x = torch::randn(9).requires_grad_();
  const auto second = [&](const torch::Tensor& y) {
    return torch::autograd::grad({torch::autograd::grad({y.sum()}, {x}, {}, true, true)[0].sum()},
                                 {x})[0];
  };
  EXPECT_TRUE(identical(second(gelu_tanh(x)), second(torch::gelu(x, "tanh"))));
}

}  // namespace
}  // namespace ampengine::test
