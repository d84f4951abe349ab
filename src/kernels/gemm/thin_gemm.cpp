// A product with only a few rows, as in generation. Its time goes into reading B once.
#include "kernels/gemm/driver.h"

namespace ampengine::kernels::cpu {
namespace {

constexpr int kMostColumns = 1024;
constexpr int kWidestVector = 16;
constexpr int kLongestUnit = 32;
constexpr int kSumsStride = kMostColumns + kLongestUnit + kWidestVector;

struct alignas(64) ThinScratch {
  float a[kMostThinRows * kMostBlockKc];
  float sums[kMostThinRows * kSumsStride];
};

/// How many values of K a block of B has. With its values along K, a few long rows are read at a
/// time. Otherwise each k is a stream of its own, and the processor prefetches only so many.
int block_kc(const Term& term, std::int64_t n) {
  if (term.b.source->runs_along_k()) return kMostBlockKc;
  return n <= 128 ? 256 : n <= 1024 ? 32 : 16;
}

void add_term(const InstructionSet& set, const GemmProblem& problem, const Term& term,
              const TileSums& sums) {
  auto& scratch = thread_scratch<ThinScratch>();
  auto& blocks = thread_scratch<BlockScratch>();
  Operand a = term.a;
  if (sums.first_column > 0) a.cast = {};  // all tiles read A, and one writes its cast
  const int most_kc = block_kc(term, problem.n);
  for (std::int64_t k = 0; k < term.k; k += most_kc) {
    const auto kc = static_cast<int>(std::min<std::int64_t>(most_kc, term.k - k));
    set.copy_matrix(read_rounded(set, a, {0, 0, sums.rows, k, kc}, problem.dtype, blocks),
                    {scratch.a, Dtype::kF32, kc, 1}, sums.rows, kc);
    // The kernel goes over a block once for each pair of rows, so it should stay in the cache.
    constexpr int kCachedValues = 1 << 14;
    const int step = std::max(kWidestVector, kCachedValues / kc / 64 * 64);
    for (int column = 0, left = sums.columns; left > 0; column = sums.columns - left) {
      TileSums part = sums;
      part.data += column;
      part.columns = left < step + kWidestVector ? left : step;
      left -= part.columns;
      const Block block{0, sums.first_column + column, part.columns, k, kc};
      const Matrix read = read_block(set, term.b, block, blocks);
      const bool rounds_in_registers =
          read.dtype == Dtype::kF32 && sums.rows <= 2 && term.b.cast.data == nullptr;
      const Matrix b = rounds_in_registers
                           ? read
                           : rounded_block(set, term.b, block, read, problem.dtype, blocks);
      set.multiply_thin(scratch.a, b, problem.dtype, kc, part);
    }
  }
}

}  // namespace

void thin_gemm(const InstructionSet& set, const Threads& threads, const GemmProblem& problem) {
  constexpr std::int64_t kCostOfReading = 3;  // of a value of B, in multiply-adds
  // Measured, a thread needs twice the usual work here to pay for its start.
  const int workers =
      threads_for(threads, (problem.m + kCostOfReading) * problem.n * (problem.k() + 4) / 2);
  // A column's sum has one order in any tile that fills a vector, so the tiles may follow the
  // threads. The last tile takes what is left over.
  const std::int64_t unit =
      problem.terms[0].b.source->runs_along_k() ? kWidestVector : kLongestUnit;
  Partition tiles(std::max(unit, problem.n / unit * unit), unit, kMostColumns);
  tiles.length = problem.n;
  tiles.count = std::min(tiles.units, round_up(tiles.count, workers));
  for_each_on(threads, workers, tiles.count, /*may_steal=*/false, [&](std::int64_t tile) {
    const TileSums sums{.data = thread_scratch<ThinScratch>().sums,
                        .stride = kSumsStride,
                        .first_row = 0,
                        .first_column = tiles.start(tile),
                        .rows = static_cast<int>(problem.m),
                        .columns = tiles.size(tile)};
    for (int i = 0; i < sums.rows; ++i)
      std::fill_n(sums.data + i * sums.stride, round_up(sums.columns, kWidestVector), 0.0F);
    for (const Term& term : problem.terms) {
      if (term.k > 0) add_term(set, problem, term, sums);
    }
    set.run_epilogue(problem.epilogue, sums, {});
  });
}

}  // namespace ampengine::kernels::cpu
