#include "runtime/gemm.h"

#include <random>

#include "runtime/devices.h"
#include "support/fixtures.h"

namespace ampengine::test {
namespace {

class Matmul : public OnKernels {
 protected:
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  torch::Dtype any_type() { return pick({torch::kFloat32, torch::kFloat16, torch::kBFloat16}); }

  /// By rows, by columns or with gaps, inside a larger buffer of NaN that must not be read.
  torch::Tensor draw(std::int64_t batches, std::int64_t rows, std::int64_t columns, int layout) {
    const torch::Tensor values = torch::randn({batches, rows, columns}).to(any_type());
    const std::int64_t gap = layout == 2 ? 2 : 1;
    torch::Tensor buffer = values.new_full({batches, rows + 1, columns * gap + 3}, kNaN);
    if (layout == 1) buffer = buffer.mT().contiguous().mT();
    return buffer.slice(1, 1).slice(2, 1, 1 + columns * gap, gap).copy_(values);
  }

  /// The formats without scales, whose sums are as exact as fp32's.
  static const kernels::cpu::GemmFormat& format_for(torch::Dtype dtype) {
    const auto& set = detail::cpu_instruction_set();
    return dtype == torch::kBFloat16 && set.bf16 != nullptr ? *set.bf16 : *set.fp32;
  }

  void check(std::int64_t batches, std::int64_t m, std::int64_t k, std::int64_t n) {
    const bool for_unit = detail::cpu_instruction_set().bf16 != nullptr && pick({true, false});
    const torch::Dtype dtype = for_unit ? torch::kBFloat16 : any_type();
    const auto rounded = [&](const torch::Tensor& x) { return in_fp64(x.to(dtype)); };
    const torch::Tensor a = draw(batches, m, k, pick({0, 0, 1, 1, 2}));
    const torch::Tensor b = draw(batches, k, n, pick({0, 0, 1, 1, 2}));
    const auto cast_of = [&](const torch::Tensor& x) {
      if (dtype == torch::kFloat32 || pick({true, false})) return torch::Tensor();
      return torch::empty_strided(x.sizes(), x.strides(), dtype).fill_(kNaN);
    };
    const torch::Tensor a_cast = cast_of(a);
    const torch::Tensor b_cast = cast_of(b);
    detail::Gemm product{.a = detail::MatrixRef(a).keeping_cast_in(a_cast),
                         .b = detail::MatrixRef(b).keeping_cast_in(b_cast),
                         .dtype = dtype,
                         .alpha = pick({1.0, -0.5}),
                         .beta = pick({1.0, 2.0})};
    torch::Tensor exact = rounded(a).bmm(rounded(b));
    if (const std::int64_t rank = pick({0, 0, 0, 3, 16}); rank > 0) {
      product.a2 = draw(batches, m, rank, pick({0, 1}));
      product.b2 = draw(batches, rank, n, pick({0, 1}));
      exact += rounded(product.a2.base()).bmm(rounded(product.b2.base()));
      k += rank;
    }
    exact *= product.alpha;
    if (pick({true, false})) {
      product.addend = draw(1, pick({m, 1L}), pick({n, n, 1L}), pick({0, 0, 1}));
      exact += product.beta * in_fp64(product.addend.base());
    }
    torch::Tensor frame = torch::full({batches, m + 1, n + 1}, 7, any_type());
    if (pick({true, false, false})) frame = frame.mT().contiguous().mT();
    const torch::Tensor out = frame.slice(1, 0, m).slice(2, 0, n);
    detail::gemm_in(format_for(dtype), product, out);
    SCOPED_TRACE(c10::str(dtype, ": ", a.dtype(), a.sizes(), a.strides(), " x ", b.dtype(),
                          b.sizes(), b.strides()));
    const double summing = 1e-6 * (4 + 3 * std::sqrt(static_cast<double>(k)));
    ASSERT_TRUE(close(out, exact, epsilon(out.scalar_type()) / 2, summing));
    ASSERT_TRUE(frame.select(1, m).eq(7).all().item<bool>() &&
                frame.select(2, n).eq(7).all().item<bool>());
    ASSERT_TRUE(!a_cast.defined() || identical(a_cast, a.to(dtype)));
    ASSERT_TRUE(!b_cast.defined() || identical(b_cast, b.to(dtype)));
  }

  std::mt19937 random_{6};  // NOLINT(bugprone-random-generator-seed): a test must repeat
};
AMPENGINE_TEST_ON_CPU_SETS(Matmul);

TEST_P(Matmul, MatchesFp64AroundTheRegisterTile) {
  for (int trial = 0; trial < 600; ++trial) {
    const auto size = [&] { return static_cast<std::int64_t>(1 + random_() % 70); };
    ASSERT_NO_FATAL_FAILURE(check(pick({1, 1, 3}), size(), size(), size()));
  }
}

TEST_P(Matmul, MatchesFp64AroundTheCacheBlocks) {
  for (int trial = 0; trial < 40; ++trial) {
    ASSERT_NO_FATAL_FAILURE(check(1, pick({7, 144, 145, 301, 576, 1153}),
                                  pick({255, 256, 257, 513, 800, 1027, 2100}),
                                  pick({17, 100, 768, 769, 1540})));
  }
}

TEST_P(Matmul, MatchesFp64OnThinProducts) {
  for (int trial = 0; trial < 200; ++trial) {
    std::array<std::int64_t, 3> sizes = {1 + static_cast<std::int64_t>(random_() % 9),
                                         pick({1, 5, 16, 17, 67, 300}), pick({3, 33, 1025, 2100})};
    std::ranges::shuffle(sizes, random_);
    ASSERT_NO_FATAL_FAILURE(check(pick({1, 1, 2}), sizes[0], sizes[1], sizes[2]));
  }
}

TEST_P(Matmul, AddsIntoItsOutputAlikeOnAnyThreadCount) {
  const auto dtype =
      detail::cpu_instruction_set().bf16 != nullptr ? torch::kBFloat16 : torch::kFloat32;
  const int threads_before = torch::get_num_threads();
  for (const std::int64_t m : {300, 3}) {
    const torch::Tensor a = torch::randn({2, m, 1100}).to(dtype);
    const torch::Tensor b = torch::randn({2, 1100, m == 3 ? 387 : 750}).to(dtype);
    std::vector<torch::Tensor> results;
    for (const int threads : {1, 2, 7}) {
      torch::set_num_threads(threads);
      results.push_back(torch::ones({2, m, b.size(2)}));
      detail::gemm_in(format_for(dtype), {.a = a, .b = b, .dtype = dtype, .addend = results.back()},
                      results.back());
    }
    EXPECT_TRUE(close(results[0], in_fp64(a).bmm(in_fp64(b)) + 1, 0, 1e-4));
    EXPECT_TRUE(identical(results[1], results[0]));
    EXPECT_TRUE(identical(results[2], results[0]));
  }
  torch::set_num_threads(threads_before);
}

TEST_P(Matmul, AppliesGeluToTheRoundedSums) {
  for (const auto dtype : {torch::kBFloat16, torch::kFloat16}) {
    for (const auto& [m, n] : {std::pair{1, 37}, {37, 2}, {101, 203}}) {
      detail::Gemm product{.a = torch::randn({m, 40}),
                           .b = torch::randn({40, n}) / 4,
                           .dtype = dtype,
                           .addend = torch::randn({n})};
      const torch::Tensor sums = torch::empty({m, n}, dtype);
      detail::gemm_in(format_for(dtype), product, sums);
      const torch::Tensor out = torch::empty_like(sums);
      product.gelu = true;
      product.before_gelu = torch::empty_like(sums);
      detail::gemm_in(format_for(dtype), product, out);
      EXPECT_TRUE(identical(product.before_gelu.base(), sums));
      EXPECT_TRUE(close(out, torch::gelu(in_fp64(sums), "tanh"), epsilon(dtype) / 2, 1e-6));
    }
  }
}

TEST(WorkQueue, StartsEachThreadOnItsOwnShareAndHandsOutEachPieceOnce) {
  using Pieces = std::vector<std::pair<std::int64_t, std::int64_t>>;
  kernels::cpu::WorkQueue queue(/*size=*/11, /*piece=*/2, /*threads=*/3);
  Pieces pieces;
  const auto record = [&](std::int64_t begin, std::int64_t end) {
    pieces.emplace_back(begin, end);
  };
  queue.drain(1, record);  // alone, as if the other threads were late
  queue.drain(0, record);
  EXPECT_EQ(pieces, (Pieces{{4, 6}, {6, 8}, {8, 10}, {10, 11}, {0, 2}, {2, 4}}));
}

}  // namespace
}  // namespace ampengine::test
