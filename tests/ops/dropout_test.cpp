#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class Dropout : public OnKernels {};
AMPENGINE_TEST_ON_CPU_SETS(Dropout);

TEST_P(Dropout, BackwardUsesTheForwardsMask) {
  for (const auto dtype : {torch::kFloat32, torch::kFloat16, torch::kBFloat16}) {
    for (const std::int64_t size : {0, 1, 19, 20'001}) {
      const torch::Tensor x = (torch::rand({size, 2}) + 1).to(dtype).t().requires_grad_();
      const torch::Tensor upstream = torch::randn({size, 2}).to(dtype).t();
      const torch::Tensor y = ampengine::dropout(x, 0.25, true);
      y.backward(upstream);
      const torch::Tensor factors = y.ne(0).to(torch::kFloat64) / 0.75;
      EXPECT_TRUE(close(y, factors * x, epsilon(dtype) / 2 + 1e-7));
      EXPECT_TRUE(close(x.grad(), factors * upstream, epsilon(dtype) / 2 + 1e-7, 0x1p-25));
    }
  }
}

TEST_P(Dropout, DrawsAreIndependentAtTheGivenRate) {
  constexpr std::int64_t kSize = 1 << 20;
  constexpr double kFiveSigma = 5.0 / 1000;
  for (const double p : {0.01, 0.2, 0.5}) {
    const auto standardised = [&] {
      return (ampengine::dropout(torch::ones(kSize), p, true).eq(0).to(torch::kFloat64) - p) /
             std::sqrt(p * (1 - p));
    };
    const torch::Tensor draws = standardised();
    EXPECT_NEAR(draws.mean().item<double>(), 0, kFiveSigma);
    EXPECT_NEAR((draws * standardised()).mean().item<double>(), 0, kFiveSigma);
    for (const std::int64_t lag : {1, 2, 4, 8, 16, 128, 8192}) {
      EXPECT_NEAR((draws * draws.roll(lag)).mean().item<double>(), 0, kFiveSigma)
          << p << ' ' << lag;
    }
  }
}

TEST_P(Dropout, TheSeedFixesTheMaskOnAnyKernels) {
  const auto seeded = [] {
    torch::manual_seed(9);
    return ampengine::dropout(torch::ones(30'003), 0.5, true);
  };
  const torch::Tensor mask = seeded();
  TearDown();  // back to this machine's own kernels
  EXPECT_TRUE(identical(seeded(), mask));
  EXPECT_TRUE(ampengine::dropout(mask, 0.5, false).is_same(mask));
  EXPECT_TRUE(identical(ampengine::dropout(mask, 1, true), torch::zeros_like(mask)));
  EXPECT_TRUE(throws([&] { ampengine::dropout(mask, 1.5, true); }, "p is 1.5"));
}

}  // namespace
}  // namespace ampengine::test
