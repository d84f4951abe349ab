#include <random>

#include "runtime/devices.h"
#include "runtime/gemm.h"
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
  torch::Tensor draw(std::int64_t batches, std::int64_t rows, std::int64_t columns, int layout,
                     bool bf16 = false) {
    const torch::Tensor values =
        torch::randn({batches, rows, columns}).to(bf16 ? torch::kBFloat16 : any_type());
    const std::int64_t gap = layout == 2 ? 2 : 1;
    torch::Tensor buffer = values.new_full({batches, rows + 1, columns * gap + 3}, kNaN);
    if (layout == 1) buffer = buffer.mT().contiguous().mT();
    return buffer.slice(1, 1).slice(2, 1, 1 + columns * gap, gap).copy_(values);
  }

  void check(std::int64_t batches, std::int64_t rows, std::int64_t depth, std::int64_t columns) {
    // A bf16 unit takes over only when both operands are bf16.
    const bool bf16 = detail::cpu_instruction_set().has_bf16_unit && pick({true, true, false});
    const torch::Tensor a = draw(batches, rows, depth, pick({0, 0, 1, 1, 2}), bf16);
    const torch::Tensor b = draw(batches, depth, columns, pick({0, 0, 1, 1, 2}), bf16);
    detail::GemmOperands operands{
        .a = a, .b = b, .alpha = pick({1.0, -0.5}), .beta = pick({1.0, 2.0})};
    torch::Tensor exact = operands.alpha * a.to(torch::kFloat64).bmm(b.to(torch::kFloat64));
    if (pick({true, false})) {
      operands.addend = draw(1, pick({rows, 1L}), pick({columns, columns, 1L}), pick({0, 0, 1}));
      exact += operands.beta * operands.addend.to(torch::kFloat64);
    }
    const torch::Tensor frame = torch::full({batches, rows + 1, columns + 1}, 7, any_type());
    const torch::Tensor out = frame.slice(1, 0, rows).slice(2, 0, columns);
    ASSERT_TRUE(operands.fit_kernel(3));
    detail::cpu_gemm(operands, out);
    SCOPED_TRACE(
        c10::str(a.dtype(), a.sizes(), a.strides(), " x ", b.dtype(), b.sizes(), b.strides()));
    const double summing = 1e-6 * (4 + 3 * std::sqrt(static_cast<double>(depth)));
    ASSERT_TRUE(close(out, exact, epsilon(out.scalar_type()) / 2, summing));
    ASSERT_TRUE(frame.select(1, rows).eq(7).all().item<bool>() &&
                frame.select(2, columns).eq(7).all().item<bool>());
  }

  std::mt19937 random_{5};  // NOLINT(bugprone-random-generator-seed): a test must repeat
};
AMPENGINE_TEST_ON_CPU_SETS(Matmul);

TEST_P(Matmul, MatchesFp64AroundTheRegisterBlock) {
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

TEST_P(Matmul, AddsIntoItsOutputAlikeOnAnyThreadCount) {
  const auto dtype =
      detail::cpu_instruction_set().has_bf16_unit ? torch::kBFloat16 : torch::kFloat32;
  // On one thread the packed columns of `b` are too many to keep, and on seven they are kept.
  const torch::Tensor a = torch::randn({2, 300, 1100}).to(dtype);
  const torch::Tensor b = torch::randn({2, 1100, 750}).to(dtype);
  const int threads_before = torch::get_num_threads();
  std::vector<torch::Tensor> results;
  for (const int threads : {1, 2, 7}) {
    torch::set_num_threads(threads);
    results.push_back(torch::ones({2, 300, 750}));
    detail::cpu_gemm({.a = a, .b = b, .addend = results.back()}, results.back());
  }
  torch::set_num_threads(threads_before);
  EXPECT_TRUE(close(results[0], a.to(torch::kFloat64).bmm(b.to(torch::kFloat64)) + 1, 0, 1e-4));
  EXPECT_TRUE(identical(results[1], results[0]));
  EXPECT_TRUE(identical(results[2], results[0]));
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
