#include "ops/layer_case.h"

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

TEST_P(Gelu, TheExactFormMatchesFp64UnderAutocast) {
  for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16}) {
    const torch::Tensor x = torch::linspace(-9, 9, 40'001).to(dtype).requires_grad_();
    const torch::Tensor wide = in_fp64(x).requires_grad_();
    // erfc keeps its digits in the left tail, where 1 + erf cancels.
    const torch::Tensor exact = wide * torch::erfc(-wide * std::sqrt(0.5)) / 2;
    exact.sum().backward();
    const Autocast scope(device(), torch::kBFloat16);
    const torch::Tensor y = torch::gelu(x);
    y.backward(torch::ones_like(y));
    EXPECT_TRUE(close(y, exact, epsilon(dtype) / 2 + 4e-7, 1e-7));
    EXPECT_TRUE(close(x.grad(), wide.grad(), epsilon(dtype) / 2 + 4e-7, 3e-7));
    EXPECT_FALSE(torch::gelu(tensor({kInf, -kInf, kNaN}, dtype)).isfinite().any().item<bool>());
  }
}

TEST_P(Gelu, TheResultOfATransposedInputIsNoView) {
  const Autocast scope(device(), torch::kBFloat16);
  const torch::Tensor x = torch::randn({5, 7}).t();
  for (const torch::Tensor& y : {at::gelu(x), at::dropout(x, 0.5, true)}) {
    EXPECT_FALSE(y.is_view());
    EXPECT_EQ(y.strides(), x.strides());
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

class LinearGelu : public LayerCase {
 protected:
  static Tensors ours(const Tensors& in) {
    return {linear_gelu(in[0], in[1], in.size() > 2 ? in[2] : torch::Tensor())};
  }
  static Tensors formula(const Tensors& in) {
    const torch::Tensor product = in[0].matmul(in[1].t());
    return {torch::gelu(in.size() > 2 ? product + in[2] : product, "tanh")};
  }
};
AMPENGINE_TEST_ON_DEVICES(LinearGelu);

TEST_P(LinearGelu, MatchesFp64WithAndWithoutTheEpilogue) {
  for (const auto dtype : kKernelTypes) {
    for (const auto& [rows, width] : {std::pair{0, 8}, {1, 16}, {37, 40}, {37, 13}}) {
      Tensors in = {random({24, rows, 1}, dtype).permute({2, 1, 0}), random({width, 24}, dtype) / 8,
                    random({width}, dtype)};
      // GELU's input and its gradient are rounded, and a weight's gradient adds a term for each
      // row.
      const double error = (dtype == torch::kFloat32 ? 8 : 2) * epsilon(dtype);
      for (; in.size() >= 2; in.pop_back()) {
        for (const bool create_graph : {false, true})
          expect_like_fp64(ours, formula, in, {error, error, error * std::sqrt(rows)},
                           create_graph);
        const torch::NoGradGuard no_grad;
        EXPECT_TRUE(
            close(ours(in)[0], formula(c10::fmap(in, in_fp64))[0], epsilon(dtype) / 2, error));
      }
    }
  }
}

TEST_P(LinearGelu, FollowsAutocastAndRefusesBadArguments) {
  const torch::Tensor x = random({8, 16});
  EXPECT_TRUE(throws([&] { linear_gelu(x, x.t()); }, "weight [16, 8]"));
  EXPECT_TRUE(throws([&] { linear_gelu(x, x, x[0]); }, "bias is [16]"));
  EXPECT_TRUE(throws([&] { linear_gelu(x, x.to(torch::kFloat16)); }, "one type"));
  const Autocast scope(device(), torch::kFloat16);
  const torch::Tensor y = linear_gelu(x.requires_grad_(), x.to(torch::kFloat16));
  EXPECT_EQ(y.scalar_type(), torch::kFloat16);
}

}  // namespace
}  // namespace ampengine::test
