// Cuts a product into panels, and does again in fp32 what the guard does not vouch for.
#include "kernels/gemm/panel.h"

namespace ampengine::kernels::cpu {
namespace {

/// Some of an operand's rows, in their order.
class SelectedRows final : public OperandSource {
 public:
  SelectedRows(const Operand& operand, std::span<const int> rows)
      : operand_(operand), rows_(rows) {}

  Matrix read(const InstructionSet& set, const Block& block, float* scratch) const override {
    const Matrix to{scratch, Dtype::kF32, block.kc, 1};
    float one_row[kMostBlockKc];
    for (int i = 0; i < block.rows; ++i) {
      const Block row{operand_.batch, operand_.first_row + rows_[block.row + i], 1, block.k,
                      block.kc};
      set.copy_matrix(operand_.source->read(set, row, one_row), to.from(i, 0), 1, block.kc);
    }
    return to;
  }
  [[nodiscard]] bool runs_along_k() const override { return true; }

 private:
  Operand operand_;
  std::span<const int> rows_;
};

void repeat_rows(const InstructionSet& set, const Threads& threads, GemmProblem problem,
                 std::span<const int> rows) {
  const SelectedRows sources[2] = {{problem.terms[0].a, rows}, {problem.terms[1].a, rows}};
  for (std::size_t i = 0; i < problem.terms.size(); ++i) {
    problem.terms[i].a = {.source = &sources[i]};
    problem.terms[i].b.cast = {};  // it has been written
  }
  problem.m = std::ssize(rows);
  problem.epilogue.row_numbers = rows.data();
  problem.m <= kMostThinRows ? thin_gemm(set, threads, problem)
                             : packed_gemm(set, threads, *set.fp32, problem);
}

void multiply_panel(const Panel::Call& call, const GemmFormat& format, const GemmProblem& problem) {
  Panel panel(call, format, problem);
  const bool finished = panel.multiply();
  if (!panel.guard()) return;
  if (finished) {
    const Guard::Repeats repeats = panel.guard()->repeats(problem.epilogue.alpha);
    // Picking rows out costs about a third more than their share of the whole.
    if (panel.guard()->share_of(repeats) < 0.75) {
      const auto& [rows, columns] = repeats;
      if (!rows.empty()) repeat_rows(call.set, call.threads, panel.to_repeat(), rows);
      if (!columns.empty()) repeat_rows(call.set, call.threads, panel.to_repeat().t(), columns);
      return;
    }
  }
  multiply_panel(call, *call.set.fp32, panel.to_repeat());
}

}  // namespace

void packed_gemm(const InstructionSet& set, const Threads& threads, const GemmFormat& format,
                 const GemmProblem& problem) {
  static std::atomic<std::uint64_t> calls = 0;
  // Each thread packs all of the kept operand. With A kept, the threads also share the result's
  // rows, and the cache lines where they meet: that costs about as much as packing 512 values for
  // each row.
  const Side kept = (problem.n - problem.m) * problem.k() > 512 * problem.m ? Side::kA : Side::kB;
  const Panel::Call call{.set = set, .threads = threads, .number = ++calls, .kept = kept};
  // With no guard and one stage, nothing is stored for a panel, and its streamed side may be long.
  const bool is_light = !format.is_guarded() && problem.k() <= format.kc;
  const auto most = [&](Side side) {
    return is_light && side != kept ? 64 * kPanelSide : kPanelSide;
  };
  constexpr int kUnit = 96;  // a multiple of both sides of every register tile
  const Partition rows(problem.m, kUnit, most(Side::kA));
  const Partition columns(problem.n, kUnit, most(Side::kB));
  for (std::int64_t i = 0; i < rows.count * columns.count; ++i) {
    // Panels that share the kept operand's rows follow each other.
    const std::int64_t row = call.kept == Side::kA ? i / columns.count : i % rows.count;
    const std::int64_t column = call.kept == Side::kA ? i % columns.count : i / rows.count;
    GemmProblem panel = problem.piece(0, rows.start(row), rows.size(row), columns.start(column),
                                      columns.size(column));
    for (Term& term : panel.terms) {  // the first panel that reads a row writes its cast
      if (column > 0) term.a.cast = {};
      if (row > 0) term.b.cast = {};
    }
    multiply_panel(call, format, panel);
  }
}

}  // namespace ampengine::kernels::cpu
