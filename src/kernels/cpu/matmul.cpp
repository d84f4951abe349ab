#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <memory>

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
  [[nodiscard]] std::int64_t size_if_cut_again() const {
    return pieces < units ? length / (pieces + 1) : 0;
  }

  std::int64_t length, unit, units, pieces;
};

TileScratch& thread_scratch() {
  thread_local const auto scratch = std::make_unique_for_overwrite<TileScratch>();
  return *scratch;
}

}  // namespace

void matmul(const InstructionSet& set, const Threads& threads, const Product& product) {
  if (product.rows == 0 || product.columns == 0 || product.batches == 0) return;
  Cut rows(product.rows, set.block_rows, kMostTileRows);
  Cut columns(product.columns, set.block_columns, kMostTileColumns);
  const auto tiles = [&] { return product.batches * rows.pieces * columns.pieces; };

  // Each tile packs its own operands, which takes no barrier but favours few, square tiles. So cut
  // only until the threads get equal shares.
  const std::int64_t work = product.batches * product.rows * product.columns * product.depth;
  const auto workers = std::clamp<std::int64_t>(work / kLeastWork, 1, threads.count());
  while (divide_up(tiles(), workers) * workers * 10 > tiles() * 11) {
    Cut& longer = rows.size_if_cut_again() >= columns.size_if_cut_again() ? rows : columns;
    if (longer.size_if_cut_again() == 0) break;
    ++longer.pieces;
  }

  share_out(threads, tiles(), workers == 1 ? tiles() : 1,
            [&](std::int64_t begin, std::int64_t end) {
              for (std::int64_t i = begin; i < end; ++i) {
                const std::int64_t row = i % rows.pieces;
                const std::int64_t column = i / rows.pieces % columns.pieces;
                set.multiply_tile(product,
                                  {.batch = i / rows.pieces / columns.pieces,
                                   .first_row = rows.start(row),
                                   .first_column = columns.start(column),
                                   .rows = rows.size(row),
                                   .columns = columns.size(column)},
                                  thread_scratch());
              }
            });
}

}  // namespace ampengine::kernels::cpu
