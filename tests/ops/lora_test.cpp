#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

/// The inputs are x, weight, a, b and, if there is one, the bias.
class Lora : public LayerCase {
 protected:
  static torch::Tensor bias_in(const Tensors& in) {
    return in.size() > 4 ? in[4] : torch::Tensor();
  }
  static Layer ours(double scale) {
    return [=](const Tensors& in) -> Tensors {
      return {lora_linear(in[0], in[1], bias_in(in), in[2], in[3], scale)};
    };
  }
  static Layer formula(double scale) {
    return [=](const Tensors& in) -> Tensors {
      return {torch::linear(in[0], in[1] + scale * in[3].mm(in[2]), bias_in(in))};
    };
  }

  struct Sizes {
    std::int64_t rows, in, out, rank;
  };
  static Tensors inputs(const Sizes& n) {
    const auto matrix = [](std::int64_t rows, std::int64_t columns) {
      return random({rows, columns}) / std::sqrt(std::max<std::int64_t>(1, columns));
    };
    return {random({2, n.rows, n.in}), matrix(n.out, n.in), matrix(n.rank, n.in),
            matrix(n.out, n.rank), random({n.out})};
  }

  /// Each sum has terms that were rounded to `dtype`, so its error goes by the tensor's scale.
  static void expect_close(const Tensors& got, const Tensors& want, torch::Dtype dtype) {
    for (std::size_t i = 0; i < want.size(); ++i) {
      const double largest = want[i].numel() > 0 ? want[i].abs().max().item<double>() : 0;
      EXPECT_TRUE(close(got[i], want[i], 0, std::max(2 * epsilon(dtype), 2e-6) * largest))
          << c10::str("result ", i, ", ", dtype, " ", want[i].sizes());
    }
  }
};
AMPENGINE_TEST_ON_CPU_SETS(Lora, "cuda");

TEST_P(Lora, MatchesFp64InEveryTypeAndUnderAutocast) {
  for (const Sizes& sizes : {Sizes{5, 9, 8, 1},
                             {7, 33, 17, 3},
                             {80, 270, 40, 16},
                             {150, 20, 790, 33},
                             {0, 4, 3, 2},
                             {3, 4, 3, 0}}) {
    for (const auto dtype : kKernelTypes) {
      Tensors in = c10::fmap(inputs(sizes), [&](const torch::Tensor& x) { return x.to(dtype); });
      expect_close(outcome(ours(2), in), outcome(formula(2), c10::fmap(in, in_fp64)), dtype);

      in.pop_back();
      for (const std::size_t i : {0, 2, 3}) in[i] = in[i].to(torch::kFloat32);
      for (torch::Tensor& each : in) each = each.mT().contiguous().mT();
      expect_close(outcome(under_autocast(dtype, ours(-0.3)), in),
                   outcome(formula(-0.3), c10::fmap(in, in_fp64)), dtype);
    }
  }
}

TEST_P(Lora, IsExactOnSmallIntegersWhereEverySizeIsOne) {
  for (const auto dtype : kKernelTypes) {
    Tensors in;
    for (const double value : {2, 3, -1, 4})
      in.push_back(torch::full({1, 1}, value).to(device(), dtype));
    expect_like_fp64(ours(0.5), formula(0.5), in, {0});
  }
}

TEST_P(Lora, OnlyWhatTrainsGetsAGradientAndGradientsAddUp) {
  const Tensors in = inputs({20, 40, 24, 4});
  const Tensors wide = c10::fmap(in, in_fp64);
  for (const Tensors& all : {in, wide}) {
    all[2].requires_grad_();
    all[3].requires_grad_();
  }
  for (int pass = 0; pass < 2; ++pass) {
    under_autocast(torch::kBFloat16, ours(2))(in)[0].sum().backward();
    formula(2)(wide)[0].sum().backward();
  }
  expect_close({in[2].grad(), in[3].grad()}, {wide[2].grad(), wide[3].grad()}, torch::kBFloat16);
  for (const std::size_t i : {0, 1, 4}) EXPECT_FALSE(in[i].grad().defined());
}

TEST_P(Lora, HasASecondDerivativeAnFp64FormAndAScaleOfZero) {
  const Tensors in = inputs({2, 5, 4, 3});
  expect_like_fp64(gradient_of(ours(0.5)), gradient_of(formula(0.5)), in, {5e-4});
  expect_like_fp64(ours(0.5), formula(0.5), c10::fmap(in, in_fp64), {1e-13});
  expect_like_fp64(ours(0), formula(0), in, {1e-5});
}

TEST_P(Lora, RefusesBadArguments) {
  const Tensors in = inputs({2, 5, 4, 3});
  const auto with = [&](std::size_t i, const torch::Tensor& other) {
    Tensors changed = in;
    changed[i] = other;
    return [=] { ours(1)(changed); };
  };
  EXPECT_TRUE(throws(with(1, in[1].t()), "x is [2, 2, 5] and weight [5, 4]"));
  EXPECT_TRUE(throws(with(2, in[2].t()), "must be [rank, 5] and [4, rank]"));
  EXPECT_TRUE(throws(with(3, {}), "b is an undefined tensor"));
  EXPECT_TRUE(throws(with(4, in[2]), "bias is [3, 5]"));
  EXPECT_TRUE(throws(with(1, in[1].to(torch::kBFloat16)), "x is Float and weight BFloat16"));
  EXPECT_TRUE(throws([&] { ours(kInf)(in); }, "scale is inf"));
}

}  // namespace
}  // namespace ampengine::test
