#include "kernels/gemm/gemm.h"

#include "kernels/gemm/driver.h"

namespace ampengine::kernels::cpu {
namespace {

/// The kernels run their vectors along the rows of the result. They do best if those are dense in
/// memory, but above all they must be long enough to fill the vectors.
bool is_better_transposed(const GemmProblem& problem, const GemmFormat& format) {
  if (std::min(problem.m, problem.n) <= std::max(kMostThinRows, format.nr / 2))
    return problem.n < problem.m;
  const Matrix& out = problem.epilogue.out;
  return out.row_stride == 1 && out.column_stride != 1;
}

/// Dot products along a K too short for their vectors gather each value once for each pair of rows.
bool is_thin(const GemmProblem& problem) {
  const Term& term = problem.terms[0];
  return problem.m <= kMostThinRows &&
         (problem.m <= 2 || term.k >= 16 || !term.b.source->runs_along_k());
}

}  // namespace

GemmProblem GemmProblem::piece(std::int64_t batch, std::int64_t row, std::int64_t rows,
                               std::int64_t column, std::int64_t columns) const {
  const auto skip = [&](Operand& operand, std::int64_t count) {
    operand.batch += batch;
    operand.first_row += count;
    operand.cast = operand.cast.from(count, 0, batch);
  };
  GemmProblem part = *this;
  part.m = rows;
  part.n = columns;
  part.batches = 1;
  for (Term& term : part.terms) {
    skip(term.a, row);
    skip(term.b, column);
  }
  for (Matrix* matrix : {&part.epilogue.out, &part.epilogue.addend, &part.epilogue.before_gelu})
    *matrix = matrix->from(row, column, batch);
  return part;
}

GemmProblem GemmProblem::t() const {
  GemmProblem other = *this;
  std::swap(other.m, other.n);
  for (Term& term : other.terms) std::swap(term.a, term.b);
  for (Matrix* matrix : {&other.epilogue.out, &other.epilogue.addend, &other.epilogue.before_gelu})
    *matrix = matrix->t();
  return other;
}

Matrix read_block(const InstructionSet& set, const Operand& operand, Block block,
                  BlockScratch& scratch) {
  block.batch += operand.batch;
  block.row += operand.first_row;
  return operand.source->read(set, block, scratch.read);
}

Matrix read_rounded(const InstructionSet& set, const Operand& operand, const Block& block,
                    Dtype dtype, BlockScratch& scratch) {
  return rounded_block(set, operand, block, read_block(set, operand, block, scratch), dtype,
                       scratch);
}

Matrix rounded_block(const InstructionSet& set, const Operand& operand, const Block& block,
                     const Matrix& values, Dtype dtype, BlockScratch& scratch) {
  Matrix rounded = operand.cast.from(block.row, block.k);
  if (rounded.data == nullptr) {
    if (values.dtype == dtype || dtype == Dtype::kF32) return values;
    rounded = operand.source->runs_along_k() ? Matrix{scratch.rounded, dtype, block.kc, 1}
                                             : Matrix{scratch.rounded, dtype, 1, block.rows};
  }
  set.copy_matrix(values, rounded, block.rows, block.kc);
  return rounded;
}

int threads_for(const Threads& threads, std::int64_t multiply_adds) {
  if (multiply_adds < 2 * kLeastWork) return 1;
  return static_cast<int>(std::min<std::int64_t>(multiply_adds / kLeastWork, threads.count()));
}

void gemm(const InstructionSet& set, const Threads& threads, const GemmFormat& format,
          const GemmProblem& given) {
  const GemmProblem problem = is_better_transposed(given, format) ? given.t() : given;
  const auto multiply = [&](const Threads& team, std::int64_t batch) {
    const GemmProblem one = problem.piece(batch, 0, problem.m, 0, problem.n);
    is_thin(one) ? thin_gemm(set, team, one) : packed_gemm(set, team, format, one);
  };
  // Small matrices go to one thread each, which saves the threads' meetings inside each product.
  constexpr std::int64_t kLargeProduct = 1 << 24;
  const std::int64_t work = problem.m * problem.n * (problem.k() + kCostOfValue) +
                            (problem.m + problem.n) * problem.k() * kCostOfValue;
  if (problem.batches == 1 || work >= kLargeProduct || problem.batches < threads.count()) {
    for (std::int64_t batch = 0; batch < problem.batches; ++batch) multiply(threads, batch);
    return;
  }
  const int workers = threads_for(threads, work * problem.batches);
  WorkQueue queue(problem.batches, 1, workers);
  run_on(threads, workers, [&](int thread) {
    queue.drain(thread, [&](std::int64_t batch, std::int64_t) { multiply(kThisThread, batch); });
  });
}

}  // namespace ampengine::kernels::cpu
