#include "optim/cpu_product.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using Tensors = std::vector<torch::Tensor>;

class Attention : public OnKernels {
 protected:
  /// The dropout factors that follow `manual_seed(seed)`, read off with values of one-hot rows.
  static torch::Tensor factors_after(std::uint64_t seed, std::int64_t time, double p) {
    const torch::Tensor zeros = torch::zeros({2, 3, time, time});
    torch::manual_seed(seed);
    const torch::Tensor weights =
        causal_attention(zeros, zeros, torch::eye(time).expand_as(zeros), p);
    return weights.ne(0).to(torch::kFloat64) / (1 - p);
  }

  static void check(torch::Dtype dtype, std::int64_t time, std::int64_t width, double p) {
    const torch::Tensor joined = torch::randn({2, time, 3, 3, width}).to(dtype).requires_grad_();
    const torch::Tensor wide = joined.detach().to(torch::kFloat64).requires_grad_();
    const torch::Tensor upstream = torch::randn({2, 3, width, time}).to(dtype).mT();
    const auto split = [](const torch::Tensor& tensor) {
      return tensor.permute({2, 0, 3, 1, 4}).unbind();
    };

    const Tensors qkv = split(wide);
    const torch::Tensor future = torch::ones({time, time}, torch::kBool).triu(1);
    const torch::Tensor scores = qkv[0].matmul(qkv[1].mT()) / std::sqrt(width);
    const torch::Tensor exact =
        (scores.masked_fill(future, -kInf).softmax(-1) * factors_after(time, time, p))
            .matmul(qkv[2]);
    exact.backward(upstream.to(torch::kFloat64));

    torch::manual_seed(time);
    const Tensors ours = split(joined);
    const torch::Tensor result = causal_attention(ours[0], ours[1], ours[2], p);
    result.backward(upstream);
    SCOPED_TRACE(c10::str(dtype, " time ", time, " width ", width, " p ", p));
    EXPECT_TRUE(close(result, exact, epsilon(dtype) / 2, 5e-6));
    EXPECT_TRUE(close(joined.grad(), wide.grad(), epsilon(dtype) / 2, 1e-5));
  }
};
AMPENGINE_TEST_ON(Attention, "avx512", "wide", "avx2", "portable");

TEST_P(Attention, MatchesFp64RoundedOnce) {
  for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16}) {
    for (const auto& [time, width] :
         {std::pair{1, 1}, {17, 5}, {48, 32}, {49, 64}, {100, 19}, {290, 16}}) {
      check(dtype, time, width, 0.3);
      // Without dropout, other CPUs take LibTorch's attention.
      if (detail::cpu_prefers_own_product(dtype)) check(dtype, time, width, 0);
    }
  }
}

TEST_P(Attention, EachHeadAndRowHasItsOwnMask) {
  const torch::Tensor kept = factors_after(1, 200, 0.5).slice(2, 100).slice(3, 0, 100) - 1;
  const double five_sigma = 5 / std::sqrt(kept.numel());
  EXPECT_NEAR(kept.mean().item<double>(), 0, five_sigma);
  for (const int dim : {1, 2, 3})
    EXPECT_NEAR((kept * kept.roll(1, dim)).mean().item<double>(), 0, five_sigma);
  EXPECT_NEAR((kept[0] * kept[1]).mean().item<double>(), 0, five_sigma * std::sqrt(2));
}

TEST_P(Attention, FollowsAutocastAndPassesOverflowOn) {
  const torch::Tensor x = torch::randn({1, 1, 5, 4});
  const Autocast scope(torch::kCPU, torch::kFloat16);
  EXPECT_EQ(causal_attention(x, x.to(torch::kFloat16), x, 0.1).scalar_type(), torch::kFloat16);
  EXPECT_FALSE(causal_attention(x * 1e6, x, x, 0.1).isfinite().all().item<bool>());
  EXPECT_TRUE(throws([&] { causal_attention(x, x, x[0]); }, "and [1, 5, 4]"));
  EXPECT_TRUE(throws([&] { causal_attention(x, x, x, 1); }, "dropout_p is 1"));
}

}  // namespace
}  // namespace ampengine::test
