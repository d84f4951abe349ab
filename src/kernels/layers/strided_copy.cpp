#include "kernels/layers/strided_copy.h"

#include <cstdlib>

#include "kernels/gemm/blocking.h"

namespace ampengine::kernels::cpu {
namespace {

/// Those that are longer than 1, from the target's outermost to its innermost, and joined where
/// they follow each other on both sides.
std::span<CopyAxis> simplified(std::span<CopyAxis> axes) {
  std::ranges::sort(axes, std::greater(), &CopyAxis::to_stride);
  std::size_t count = 0;
  for (const CopyAxis axis : axes) {
    if (axis.size == 1) continue;
    const bool joins = count > 0 && axes[count - 1].from_stride == axis.size * axis.from_stride &&
                       axes[count - 1].to_stride == axis.size * axis.to_stride;
    const std::int64_t size = joins ? axes[--count].size * axis.size : axis.size;
    axes[count++] = {size, axis.from_stride, axis.to_stride};
  }
  return axes.first(count);
}

CopyAxis take_last(std::span<CopyAxis>& axes) {
  if (axes.empty()) return {};
  const CopyAxis last = axes.back();
  axes = axes.first(axes.size() - 1);
  return last;
}

}  // namespace

void copy_strided(const InstructionSet& set, const Threads& threads, Array from, Array to,
                  std::span<CopyAxis> axes) {
  // The copy is one of many matrices. Their columns are the target's innermost dimension, and their
  // rows the source's, if that is another.
  std::span<CopyAxis> outer = simplified(axes);
  const CopyAxis columns = take_last(outer);
  const auto dense = std::ranges::find(outer, 1, &CopyAxis::from_stride);
  const bool transposes = columns.from_stride != 1 && dense != outer.end();
  if (transposes) std::rotate(dense, dense + 1, outer.end());
  const CopyAxis rows = take_last(outer);

  constexpr std::int64_t kPiece = 1 << 14;  // elements, which stay in the level 1 cache
  const std::int64_t most_columns = std::min(columns.size, transposes ? 256 : kPiece);
  const std::int64_t most_rows = std::min(rows.size, round_up(kPiece / most_columns, 16));
  const std::int64_t column_parts = divide_up(columns.size, most_columns);
  const std::int64_t row_parts = divide_up(rows.size, most_rows);
  std::int64_t pieces = row_parts * column_parts;
  for (const CopyAxis& axis : outer) pieces *= axis.size;

  const auto copy_piece = [&](std::int64_t piece) {
    const std::int64_t column = piece % column_parts * most_columns;
    const std::int64_t row = (piece /= column_parts) % row_parts * most_rows;
    const Matrix source{from.data, from.dtype, rows.from_stride, columns.from_stride, 1};
    const Matrix target{to.data, to.dtype, rows.to_stride, columns.to_stride, 1};
    std::int64_t from_offset = 0;
    std::int64_t to_offset = 0;
    piece /= row_parts;
    for (auto axis = outer.rbegin(); axis != outer.rend(); piece /= (axis++)->size) {
      from_offset += piece % axis->size * axis->from_stride;
      to_offset += piece % axis->size * axis->to_stride;
    }
    set.copy_matrix(source.from(row, column, from_offset), target.from(row, column, to_offset),
                    static_cast<int>(std::min(most_rows, rows.size - row)),
                    static_cast<int>(std::min(most_columns, columns.size - column)));
  };
  share_out(threads, pieces, divide_up(kPiece, most_rows * most_columns),
            [&](std::int64_t begin, std::int64_t end) {
              for (std::int64_t piece = begin; piece < end; ++piece) copy_piece(piece);
            });
}

}  // namespace ampengine::kernels::cpu
