#include <random>

#include "ops/layer_case.h"

namespace ampengine::test {
namespace {

class SmallLayers : public LayerCase {};
AMPENGINE_TEST_ON_CPU_SETS(SmallLayers);

TEST_P(SmallLayers, MaxPoolingPicksWhatLibTorchPicks) {
  std::mt19937 engine(28);  // NOLINT(bugprone-random-generator-seed,cert-msc*): to be repeatable
  const auto between = [&](std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution(low, high)(engine);
  };
  for (int trial = 0; trial < 200; ++trial) {
    const std::array window = {between(1, 4), between(1, 5)};
    const std::array stride = {between(1, 3), between(1, trial % 10 == 0 ? 20 : 3)};
    const std::array padding = {between(0, window[0] / 2), between(0, window[1] / 2)};
    // Few values, so that many tie.
    const torch::Tensor x =
        torch::randint(-3, 3, {2, between(1, 40), between(4, 12), between(5, 50)}, torch::kFloat64);
    x.masked_fill_(x < (trial % 4 == 0 ? 2 : -2), -kInf);
    x.masked_fill_(torch::rand(x.sizes()) < 0.02, NAN);
    const auto pool = [&](const torch::Tensor& image) {
      return at::max_pool2d_with_indices(image, window, stride, padding, 1, trial % 3 == 0);
    };
    const auto [want, wanted_places] = pool(x);
    const torch::Dtype dtype = trial % 2 == 0 ? torch::kFloat16 : torch::kBFloat16;
    const Autocast scope(device(), dtype);
    const auto [got, places] = pool(x.to(dtype));
    ASSERT_TRUE(identical(places, wanted_places)) << trial;
    ASSERT_TRUE(identical(got.nan_to_num(9), want.to(dtype).nan_to_num(9))) << trial;
  }
  const Autocast scope(device(), torch::kBFloat16);
  EXPECT_TRUE(throws<c10::Error>([&] { at::max_pool2d(random({1, 1, 2, 2}, torch::kBFloat16), 3); },
                                 "too small"));
}

TEST_P(SmallLayers, TanhMatchesFp64OnEvery16BitValue) {
  for (const auto dtype : {torch::kFloat16, torch::kBFloat16}) {
    const torch::Tensor all = torch::arange(-32768, 32768).to(torch::kInt16).view(dtype);
    const torch::Tensor x = all.masked_select(all.isnan().logical_not());
    const torch::Tensor want = in_fp64(x).tanh();
    const Autocast scope(device(), dtype);
    // fp16's subnormal numbers are 2^-24 apart, and bf16's may be taken for 0.
    EXPECT_TRUE(close(x.tanh(), want, epsilon(dtype) / 2 + 1e-6,
                      dtype == torch::kFloat16 ? 0x1p-25 : 0x1p-126));
    EXPECT_TRUE(identical(all.tanh().isnan(), all.isnan()));
    EXPECT_EQ(all.view({256, 256}).t().tanh().stride(0), 1);
  }
}

}  // namespace
}  // namespace ampengine::test
