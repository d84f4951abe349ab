#include "kernels/gemm/nested_source.h"

#include <algorithm>

#include "kernels/cpu/instruction_set.h"

namespace ampengine::kernels::cpu {
namespace {

/// How many of the axes' elements lie side by side in memory.
std::int64_t dense_run(const Axes& axes) {
  return axes.innermost().stride == 1 ? axes.innermost().size : 1;
}

struct Range {
  const Axes& axes;
  std::int64_t first;
  int count;
};

/// Writes a dense (lines, along) matrix.
void gather(const InstructionSet& set, const BF16* data, const Range& lines, const Range& along,
            BF16* to) {
  constexpr int kLinesAtOnce = 128;
  std::int64_t offsets[kLinesAtOnce];
  for (int line = 0; line < lines.count; line += kLinesAtOnce) {
    const int count = std::min(kLinesAtOnce, lines.count - line);
    lines.axes.offsets(lines.first + line, count, offsets);
    for (int at = 0, length = 0; at < along.count; at += length) {
      length = static_cast<int>(std::min({along.axes.run_from(along.first + at),
                                          dense_run(along.axes), std::int64_t{along.count - at}}));
      set.gather_runs(data + along.axes.offset(along.first + at), offsets, count, length,
                      to + std::ptrdiff_t{line} * along.count + at, along.count);
    }
  }
}

}  // namespace

Axes::Axes(std::initializer_list<Axis> axes) {
  std::size_t last = 0;
  for (const Axis* axis = axes.end(); axis != axes.begin();) {
    --axis;
    if (axis->size == 1) continue;
    if (axes_[last].size == 1) {
      axes_[last] = *axis;
    } else if (axis->stride == axes_[last].size * axes_[last].stride) {
      axes_[last].size *= axis->size;
    } else {
      axes_.at(++last) = *axis;
    }
  }
}

std::int64_t Axes::size() const {
  std::int64_t product = 1;
  for (const Axis& axis : axes_) product *= axis.size;
  return product;
}

std::int64_t Axes::offset(std::int64_t index) const {
  std::int64_t sum = 0;
  for (const Axis& axis : axes_) {
    if (index < axis.size) return sum + index * axis.stride;
    sum += index % axis.size * axis.stride;
    index /= axis.size;
  }
  return sum;
}

void Axes::offsets(std::int64_t first, int count, std::int64_t* to) const {
  // An odometer: division would take longer than copying a short run.
  std::int64_t at = offset(first);
  std::array<std::int64_t, 4> digits{};
  for (std::size_t i = 0; i < axes_.size(); first /= axes_[i++].size)
    digits[i] = first % axes_[i].size;
  for (int done = 0; done < count; ++done) {
    to[done] = at;
    for (std::size_t i = 0; i < axes_.size(); ++i) {
      at += axes_[i].stride;
      if (++digits[i] < axes_[i].size) break;
      at -= axes_[i].size * axes_[i].stride;
      digits[i] = 0;
    }
  }
}

bool NestedSource::runs_along_k() const { return dense_run(k_) >= dense_run(rows_); }

Matrix NestedSource::read(const InstructionSet& set, const Block& block, float* scratch) const {
  BF16* const data = data_ + block.batch * batch_stride_;
  if (rows_.run_from(block.row) >= block.rows && k_.run_from(block.k) >= block.kc) {
    return {data + rows_.offset(block.row) + k_.offset(block.k), dtype_, rows_.innermost().stride,
            k_.innermost().stride};
  }
  const Range rows{rows_, block.row, block.rows};
  const Range k{k_, block.k, block.kc};
  auto* const to = reinterpret_cast<BF16*>(scratch);
  if (runs_along_k()) {
    gather(set, data, rows, k, to);
    return {to, dtype_, block.kc, 1};
  }
  gather(set, data, k, rows, to);
  return {to, dtype_, 1, block.rows};
}

}  // namespace ampengine::kernels::cpu
