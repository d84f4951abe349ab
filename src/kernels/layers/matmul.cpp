#include "kernels/layers/matmul.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/cpu/instruction_set.h"

namespace ampengine::kernels::cpu {
namespace {

/// Fewer multiplications than this are not worth waking a thread for.
constexpr std::int64_t kLeastWork = 1 << 18;

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// One side of the output, cut into nearly equal pieces that are whole register blocks.
struct Cut {
  Cut(std::int64_t size, std::int64_t block, std::int64_t most)
      : length(size), unit(block), units(divide_up(size, block)), pieces(divide_up(size, most)) {}

  [[nodiscard]] std::int64_t start(std::int64_t piece) const {
    return std::min(length, units * piece / pieces * unit);
  }
  [[nodiscard]] int size(std::int64_t piece) const {
    return static_cast<int>(start(piece + 1) - start(piece));
  }
  [[nodiscard]] std::int64_t largest_padded_size() const { return divide_up(units, pieces) * unit; }
  [[nodiscard]] std::int64_t size_if_cut_again() const {
    return pieces < units ? length / (pieces + 1) : 0;
  }

  std::int64_t length, unit, units, pieces;
};

// A plain pointer, since a global object's destructor may still multiply after those of the main
// thread's `thread_local` objects have run.
TileScratch& thread_scratch() {
  thread_local TileScratch* scratch = nullptr;
  struct FreeWithThread {
    ~FreeWithThread() { delete std::exchange(scratch, nullptr); }
  };
  thread_local const FreeWithThread free_with_thread;
  if (scratch == nullptr) scratch = new TileScratch;
  return *scratch;
}

}  // namespace

void matmul(const InstructionSet& set, const Threads& threads, const GemmProblem& gemm) {
  if (gemm.rows == 0 || gemm.columns == 0 || gemm.batches == 0) return;
  Cut rows(gemm.rows, set.block_rows, kMostTileRows);
  Cut columns(gemm.columns, set.block_columns, kMostTileColumns);
  const auto tiles = [&] { return gemm.batches * rows.pieces * columns.pieces; };

  // Each tile packs its own operands, which takes no barrier but favours few, square tiles. So cut
  // only until the threads get equal shares.
  const std::int64_t work = gemm.batches * gemm.rows * gemm.columns * gemm.depth;
  const auto workers =
      static_cast<int>(std::clamp<std::int64_t>(work / kLeastWork, 1, threads.count()));
  while (divide_up(tiles(), workers) * workers * 10 > tiles() * 11) {
    Cut& longer = rows.size_if_cut_again() >= columns.size_if_cut_again() ? rows : columns;
    if (longer.size_if_cut_again() == 0) break;
    ++longer.pieces;
  }

  // Where a thread can keep its columns of `b` packed, more tiles cost nothing. Short ones keep
  // their sums in the cache, and let the threads finish together.
  const bool in_pairs =
      set.has_bf16_unit && gemm.a.dtype == Dtype::kBF16 && gemm.b.dtype == Dtype::kBF16;
  const bool keeps_b =
      columns.largest_padded_size() * divide_up(gemm.depth, in_pairs ? 2 : 1) <= kPackedBWords;
  if (keeps_b) {
    const std::int64_t parts = divide_up(rows.largest_padded_size(), kRowBlock);
    rows.pieces = std::min(rows.units, rows.pieces * parts);
  }

  WorkQueue queue(tiles(), 1, workers);
  run_on(threads, workers, [&](int thread) {
    std::int64_t last_panel = -1;  // a panel is the tiles that have the same batch and columns
    queue.drain(thread, [&](std::int64_t i, std::int64_t /*end*/) {
      const std::int64_t row = i % rows.pieces;
      const std::int64_t panel = i / rows.pieces;
      const std::int64_t column = panel % columns.pieces;
      const PackedB kept = panel == last_panel ? PackedB::kKept : PackedB::kPackAndKeep;
      last_panel = panel;
      set.multiply_tile(gemm,
                        {.batch = panel / columns.pieces,
                         .first_row = rows.start(row),
                         .first_column = columns.start(column),
                         .rows = rows.size(row),
                         .columns = columns.size(column),
                         .packed_b = keeps_b ? kept : PackedB::kOneBlockAtATime},
                        thread_scratch());
    });
  });
}

}  // namespace ampengine::kernels::cpu
