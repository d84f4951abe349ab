// The matmul's int8 format.
#include <random>

#include "runtime/devices.h"
#include "runtime/gemm.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;

class Int8 : public OnKernels {
 protected:
  static Tensor product(const Tensor& a, const Tensor& b, torch::Dtype dtype = torch::kBFloat16) {
    const auto& set = detail::cpu_instruction_set();
    const Tensor out = torch::empty({a.size(0), b.size(1)});
    detail::gemm_in(dtype == torch::kBFloat16 ? *set.int8_for_bf16 : *set.int8_for_fp16,
                    {.a = a, .b = b, .dtype = dtype}, out);
    return out;
  }

  /// A group's largest value is about 2.8 times the typical one, so rounding to a 127th of it costs
  /// 0.64% in each operand, and 0.9% in the product. No element may be off by seven times that.
  static void expect_rounding_errors(const Tensor& a, const Tensor& b, torch::Dtype dtype) {
    const Tensor x = in_fp64(a.to(dtype));
    const Tensor y = in_fp64(b.to(dtype));
    const Tensor typical = x.norm(2, 1).outer(y.norm(2, 0)) / std::sqrt(a.size(1));
    const Tensor errors = (product(a, b, dtype) - x.mm(y)) / typical;
    EXPECT_LT(errors.abs().max().item<double>(), 0.063) << c10::str(a.sizes(), b.sizes());
    EXPECT_LT(errors.square().mean().sqrt().item<double>(), 0.011)
        << c10::str(a.sizes(), b.sizes());
  }
};
AMPENGINE_TEST_ON(Int8, "avx512_bf16", "avx512_vnni", "avx_vnni");

TEST_P(Int8, EveryElementIsWithinItsRoundingErrorOfFp64) {
  std::mt19937 engine(29);  // NOLINT(bugprone-random-generator-seed,cert-msc*): to be repeatable
  for (int trial = 0; trial < 120; ++trial) {
    const auto size = [&](unsigned most) {
      return static_cast<std::int64_t>(17 + engine() % most);
    };
    const auto draw = [&](std::int64_t rows, std::int64_t k) {
      const Tensor values =
          torch::randn({rows, k}) * torch::pow(10, torch::rand({rows, 1}) * 4 - 2);
      return engine() % 2 == 0 ? values : values.t().contiguous().t();
    };
    const std::int64_t k = trial % 40 == 0 ? 3300 : size(700);
    expect_rounding_errors(draw(size(trial % 10 == 0 ? 1400 : 50), k),
                           draw(size(trial % 7 == 0 ? 420 : 50), k).t(),
                           trial % 2 == 0 ? torch::kBFloat16 : torch::kFloat16);
  }
}

TEST_P(Int8, AnOutlierOrAMeanCostsNoDigits) {
  const Tensor outlier = torch::randn({50, 128});
  outlier.select(1, 37).fill_(100);
  for (const Tensor& a : {outlier, torch::randn({50, 128}) + 10})
    expect_rounding_errors(a, torch::randn({128, 70}), torch::kBFloat16);
}

TEST_P(Int8, ARowDependsOnNoOtherRowAndNotOnTheThreads) {
  const Tensor a = torch::randn({300, 700});
  const Tensor b = torch::randn({700, 200});
  const Tensor before = product(a, b);
  a[7].zero_();
  a[8][699] = kInf;
  a[9][3] = NAN;
  a.slice(0, 200).mul_(1e20);
  const int threads = torch::get_num_threads();
  torch::set_num_threads(5);
  const Tensor after = product(a, b);
  torch::set_num_threads(threads);
  EXPECT_TRUE(identical(after.slice(0, 10, 200), before.slice(0, 10, 200)));
  EXPECT_TRUE(close(after[7], torch::zeros({200}), 0));
  EXPECT_FALSE(after.slice(0, 8, 10).isfinite().any().item<bool>());
  EXPECT_FALSE(product(b.t(), a.t()).slice(1, 8, 10).isfinite().any().item<bool>());
}

}  // namespace
}  // namespace ampengine::test
