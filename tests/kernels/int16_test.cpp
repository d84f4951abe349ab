// The matmul's int16 format and its guard, on operands that shared scales do not suit.
#include <numbers>
#include <random>

#include "runtime/devices.h"
#include "runtime/gemm.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using kernels::cpu::GemmFormat;
using torch::Tensor;

/// (M, K) and (K, N), in fp32.
struct Factors {
  Tensor a, b;
};

Tensor decades(at::IntArrayRef sizes, double span) {
  return torch::pow(10, (torch::rand(sizes) - 0.5) * span);
}

/// Ways to make ordinary operands awkward. `span` is in decades, and fits the type's range.
using Twist = void (*)(Factors&, double span);
const std::vector<std::pair<const char*, Twist>>& twists() {
  static const std::vector<std::pair<const char*, Twist>> all = {
      {"features in other units",
       [](Factors& f, double span) {
         const Tensor units = decades({f.a.size(1)}, span);
         f = {f.a * units, f.b / units.unsqueeze(1)};
       }},
      {"one huge feature, which half the columns ignore",
       [](Factors& f, double span) {
         f.a.select(1, 3).mul_(std::pow(10, span / 2));
         f.b[3].slice(0, 0, f.b.size(1) / 2).zero_();
       }},
      {"a few columns pick out a tiny feature",
       [](Factors& f, double span) {
         f.a.select(1, 5).mul_(std::pow(10, -span / 2));
         f.b.slice(1, 0, {}, 17).zero_()[5].fill_(1);
       }},
      {"a few rows pick out a tiny feature",
       [](Factors& f, double span) {
         f.b[7].mul_(std::pow(10, -span / 2));
         f.a.slice(0, 0, {}, 23).zero_().select(1, 7).fill_(1);
       }},
      {"rare rows", [](Factors& f, double) { f.a *= torch::rand(f.a.sizes()) < 0.01; }},
      {"tokens of unequal weight along K",
       [](Factors& f, double span) { f.b *= decades({f.b.size(0), 1}, span); }},
      {"rows of unequal weight",
       [](Factors& f, double span) { f.a *= decades({f.a.size(0), 1}, span); }},
      {"every value in a decade of its own",
       [](Factors& f, double span) { f.b *= decades(f.b.sizes(), span); }},
      {"many small values of one sign beside a large one",
       [](Factors& f, double span) {
         f.a = torch::ones_like(f.a) * 1.4e-5 * decades({f.a.size(0), 1}, span / 4);
         f.a.slice(1, 0, {}, 256).fill_(1);
         f.b = 1 + f.b / 64;
         f.b.slice(0, 0, {}, 256).fill_(0.15);
       }},
      {"a large mean that cancels",
       [](Factors& f, double span) { f = {f.a + std::pow(10, span / 8), f.b - f.b.mean(0)}; }},
      {"a band of rows with a huge feature that is ignored",
       [](Factors& f, double span) {
         f.a.slice(0, f.a.size(0) * 3 / 4).select(1, 9).fill_(std::pow(10, span * 0.7));
         f.b[9].zero_();
       }},
      {"the operands change places", [](Factors& f, double) { f = {f.b.t(), f.a.t()}; }}};
  return all;
}

class Int16 : public OnKernels {
 protected:
  static const GemmFormat* format(torch::Dtype dtype) {
    const auto& set = detail::cpu_instruction_set();
    return dtype == torch::kBFloat16 ? set.int16_for_bf16 : set.int16_for_fp16;
  }
  static const GemmFormat* fp32() { return detail::cpu_instruction_set().fp32; }
  static std::vector<torch::Dtype> dtypes() {
    std::vector<torch::Dtype> all = {torch::kBFloat16, torch::kFloat16};
    std::erase_if(all, [](torch::Dtype dtype) { return format(dtype) == nullptr; });
    return all;
  }
  static double widest_span(torch::Dtype dtype) { return dtype == torch::kBFloat16 ? 12 : 6; }
  static Factors ordinary(std::int64_t m, std::int64_t n, std::int64_t k) {
    return {torch::randn({m, k}), torch::randn({k, n})};
  }

  /// In fp32, added in place to `addend` if there is one.
  static Tensor multiply(const GemmFormat* in, torch::Dtype dtype, const Factors& f,
                         const Tensor& addend = {}) {
    Tensor out = addend.defined() ? addend.clone() : torch::empty({f.a.size(0), f.b.size(1)});
    detail::gemm_in(
        *in, {.a = f.a, .b = f.b, .dtype = dtype, .addend = addend.defined() ? out : addend}, out);
    return out;
  }

  /// The worst row's or column's error, as a share of what is allowed. Rounding to the type has an
  /// rms error of 0.21 epsilon, on the result and on both factors of each term. An independent
  /// error of sqrt(3) times all that would double it.
  static double worst_error(torch::Dtype dtype, const Factors& f) {
    const Tensor a = in_fp64(f.a.to(dtype));
    const Tensor b = in_fp64(f.b.to(dtype));
    const Tensor exact = a.mm(b);
    const Tensor error = multiply(format(dtype), dtype, f) - exact;
    const Tensor own_rounding =
        0.21 * epsilon(dtype) * (exact.square() + 2 * a.square().mm(b.square())).sqrt();
    double worst = 0;
    for (const int dim : {0, 1}) {
      const Tensor allowed = std::numbers::sqrt3 * own_rounding.norm(2, dim) + 1e-300;
      const auto share = (error.norm(2, dim) / allowed).max().item<double>();
      worst = std::isnan(share) ? HUGE_VAL : std::max(worst, share);
    }
    return worst;
  }

  std::mt19937 random_{11};  // NOLINT(bugprone-random-generator-seed): a test must repeat
};
AMPENGINE_TEST_ON(Int16, "avx512_bf16", "avx512_vnni", "avx512", "wide", "avx_vnni", "avx2");

TEST_P(Int16, IsExactOnSmallWholeNumbers) {
  for (int trial = 0; trial < 150; ++trial) {
    const auto size = [&](int most) { return static_cast<std::int64_t>(9 + random_() % most); };
    const auto draw = [&](std::int64_t rows, std::int64_t columns) {
      const Tensor values = torch::randint(-40, 41, {rows, columns}, torch::kFloat32);
      return random_() % 2 == 0 ? values : values.t().contiguous().t();
    };
    const std::int64_t k = trial % 50 == 0 ? 1700 : size(600) - 8;
    const Factors f{draw(size(trial % 10 == 0 ? 220 : 50), k),
                    draw(k, size(trial % 7 == 0 ? 220 : 50))};
    for (const auto dtype : dtypes())
      ASSERT_TRUE(close(multiply(format(dtype), dtype, f), in_fp64(f.a).mm(in_fp64(f.b)), 0));
  }
}

TEST_P(Int16, SumsOfEqualValuesDoNotOverflow) {
  for (const auto dtype : dtypes()) {
    // Each row has another value of the type, so that some come close to the largest norm and
    // value.
    const Tensor values = (1 + torch::arange(128) / 128.0).unsqueeze(1);
    for (const std::int64_t k : {1, 2, 3, 64, 181, 256, 512}) {
      const Factors f{values.expand({128, k}), -values.t().expand({k, 128})};
      EXPECT_TRUE(close(multiply(format(dtype), dtype, f), in_fp64(f.a).mm(in_fp64(f.b)), 0x1p-23));
    }
  }
}

TEST_P(Int16, KeepsOrdinaryOperandsAndRepeatsOnlyWhatFails) {
  for (const auto dtype : dtypes()) {
    Factors f = ordinary(200, 120, 300);
    f.a.select(1, 5).mul_(1e-4);
    f.b.select(1, 77).zero_()[5].fill_(1);
    const Tensor as_in_fp32 = multiply(format(dtype), dtype, f).eq(multiply(fp32(), dtype, f));
    EXPECT_TRUE(identical(as_in_fp32.all(0).nonzero().flatten(), torch::tensor({77})));
    EXPECT_FALSE(as_in_fp32.all(1).any().item<bool>());
  }
}

TEST_P(Int16, BadRowsThatSpoilEveryColumnAreRepeatedAlone) {
  for (const auto dtype : dtypes()) {
    Factors f = ordinary(400, 100, 200);
    f.a.slice(0, 380).select(1, 9).fill_(6e4);
    f.b[9].zero_();
    const Tensor as_in_fp32 =
        multiply(format(dtype), dtype, f).eq(multiply(fp32(), dtype, f)).all(1);
    EXPECT_TRUE(as_in_fp32.slice(0, 380).all().item<bool>());
    EXPECT_FALSE(as_in_fp32.slice(0, 0, 280).any().item<bool>());
    EXPECT_LE(worst_error(dtype, f), 1);
  }
}

TEST_P(Int16, AwkwardOperandsAreAsRightAsIn16Bits) {
  for (const auto dtype : dtypes()) {
    for (const auto& [name, twist] : twists()) {
      for (const double share : {0.2, 0.5, 1.0}) {
        Factors f = ordinary(110, 70, 520);
        twist(f, share * widest_span(dtype));
        EXPECT_LE(worst_error(dtype, f), 1) << name << c10::str(", ", dtype, ", ", share);
      }
    }
  }
}

TEST_P(Int16, TheEndsOfTheRangeAreAsRightAsIn16Bits) {
  const std::map<torch::Dtype, std::vector<std::pair<double, double>>> sizes = {
      {torch::kBFloat16,
       {{1e36, 1e-3}, {1e17, 1e17}, {1e12, 1e12}, {1e-33, 1e30}, {1e-19, 1}, {1e-16, 1e-16}}},
      {torch::kFloat16, {{1e4, 1e4}, {1e-7, 1e4}, {1e-7, 1e-7}}}};
  for (const auto dtype : dtypes()) {
    for (const auto& [of_a, of_b] : sizes.at(dtype)) {
      const Factors f = ordinary(40, 40, 300);
      EXPECT_LE(worst_error(dtype, {f.a * of_a, f.b * of_b}), 1) << of_a << " by " << of_b;
    }
  }
}

/// Climbs towards the guard's threshold: each round changes the worst recipe so far a little.
TEST_P(Int16, ASearchFindsNoWorseOperands) {
  struct Recipe {
    std::array<std::size_t, 3> twists;
    std::array<double, 3> spans;
    std::uint64_t seed;
  };
  for (const auto dtype : dtypes()) {
    std::uniform_real_distribution<double> any_span(0, widest_span(dtype) / 2);
    double worst_of_all = 0;
    for (int start = 0; start < 6; ++start) {
      Recipe best{};
      double worst = 0;
      for (int round = 0; round < 30; ++round) {
        Recipe recipe = best;
        for (std::size_t i = 0; i < recipe.twists.size(); ++i) {
          if (round > 0 && random_() % 3 != 0) continue;
          if (round == 0 || random_() % 2 == 0) recipe.twists[i] = random_() % twists().size();
          recipe.spans[i] = any_span(random_);
          recipe.seed = random_();
        }
        torch::manual_seed(recipe.seed);
        Factors f = ordinary(64, 64, 270);
        std::string names;
        for (std::size_t i = 0; i < recipe.twists.size(); ++i) {
          twists()[recipe.twists[i]].second(f, recipe.spans[i]);
          names += c10::str(twists()[recipe.twists[i]].first, " by ", recipe.spans[i], "; ");
        }
        const double error = worst_error(dtype, {f.a.clamp(-6e4, 6e4), f.b.clamp(-6e4, 6e4)});
        ASSERT_LE(error, 1) << names << c10::str(dtype, ", seed ", recipe.seed);
        if (error > worst) std::tie(worst, best) = std::tie(error, recipe);
      }
      worst_of_all = std::max(worst_of_all, worst);
    }
    EXPECT_GT(worst_of_all, 0.1) << "the search never left fp32";
  }
}

TEST_P(Int16, AnInfOrNanReachesWhatItDoesInFp32) {
  for (const auto dtype : dtypes()) {
    for (const double bad : {HUGE_VAL, -HUGE_VAL, kNaN}) {
      for (const bool in_a : {true, false}) {
        const Factors f = ordinary(120, 40, 1700);
        (in_a ? f.a[119] : f.b.select(1, 20))[random_() % 2 == 0 ? 0 : 1699] = bad;
        const Tensor addend = torch::randn({120, 40});
        const Tensor got = multiply(format(dtype), dtype, f, addend);
        const Tensor want = f.a.to(dtype).to(torch::kFloat32).mm(f.b.to(dtype).to(torch::kFloat32));
        EXPECT_TRUE(close(got.nan_to_num(7, 8, 9), (want + addend).nan_to_num(7, 8, 9), 0, 1e-3));
      }
    }
  }
}

TEST_P(Int16, AddsInPlaceAlikeOnAnyThreadCountAndAfterAnyCall) {
  const int threads_before = torch::get_num_threads();
  const torch::Dtype dtype = dtypes().front();
  // In turn: all of it fails, half of it, a few columns, a few rows, and nothing.
  for (const std::size_t twist : {0, 1, 2, 3, 6}) {
    Factors f = ordinary(twist == 3 ? 1200 : 210, twist == 3 ? 40 : 200, twist == 2 ? 1600 : 130);
    twists()[twist].second(f, widest_span(dtype));
    const Tensor product = in_fp64(f.a.to(dtype)).mm(in_fp64(f.b.to(dtype)));
    const Tensor addend = product.to(torch::kFloat32) * 2;
    std::vector<Tensor> results;
    for (const int threads : {1, 2, 7}) {
      torch::set_num_threads(threads);
      results.push_back(multiply(format(dtype), dtype, f, addend));
      multiply(format(dtype), dtype, {f.a.flip(0), f.b.flip(1)});
    }
    for (const int dim : {0, 1}) {
      const Tensor error = (results[0] - 3 * product).norm(2, dim) / product.norm(2, dim);
      EXPECT_LT(error.max().item<double>(), epsilon(dtype) / 3) << twists()[twist].first;
    }
    EXPECT_TRUE(identical(results[1], results[0]) && identical(results[2], results[0]));
  }
  torch::set_num_threads(threads_before);
}

TEST_P(Int16, AnAddendThatCancelsTheProductLeavesTheRestRight) {
  for (const auto dtype : dtypes()) {
    const Factors f = ordinary(60, 60, 256);
    const Tensor rest = torch::randn({60, 60}) / 100;
    const Tensor product = in_fp64(f.a.to(dtype)).mm(in_fp64(f.b.to(dtype)));
    EXPECT_TRUE(close(multiply(format(dtype), dtype, f, (rest - product).to(torch::kFloat32)), rest,
                      0, 1e-4));
  }
}

}  // namespace
}  // namespace ampengine::test
