#include "kernels/gemm/guard.h"

#include <numeric>

namespace ampengine::kernels::cpu {
namespace {

/// Adds, for each row of `own`, the variance of the errors of its products with all rows of
/// `other`.
void add_variances(const PackedPart& own, const PackedPart& other, int group_size,
                   double* variances) {
  const PackedBlock& a = own.blocks[0];
  const PackedBlock& b = other.blocks[0];
  for (int group = 0; group < own.groups; ++group) {
    // Four partial sums, which the compiler can keep in vectors. Padding has scales of 0.
    constexpr int kSums = 4;
    double squared_scales[kSums] = {};
    double squared_norms[kSums] = {};
    for (std::ptrdiff_t j = group * b.scale_stride, end = j + b.rows; j < end; j += kSums) {
      for (int i = 0; i < kSums; ++i) {
        const double squared_scale = static_cast<double>(b.scales[j + i]) * b.scales[j + i];
        squared_scales[i] += squared_scale;
        squared_norms[i] += squared_scale * b.squares[j + i];
      }
    }
    const double of_scales = std::accumulate(squared_scales, squared_scales + kSums, 0.0) / 6;
    // Each value may be one step larger than it was counted, also where its square underflowed.
    const double of_norms =
        std::accumulate(squared_norms, squared_norms + kSums, 0.0) / 6 + of_scales * group_size;
    const float* scales = a.scales + group * a.scale_stride;
    const float* squares = a.squares + group * a.scale_stride;
    for (int i = 0; i < a.rows; ++i)
      variances[i] +=
          static_cast<double>(scales[i]) * scales[i] * (of_norms + squares[i] * of_scales);
  }
}

}  // namespace

SquaredNorms Guard::add_stage(Tile tile, const Stage& stage, const PackedPart& a,
                              const PackedPart& b) {
  Axis& rows = axis_of(tile, 0);
  Axis& columns = axis_of(tile, 1);
  if (stage.number == 0) {
    std::fill_n(rows.variances, a.blocks[0].rows, 0.0);
    std::fill_n(columns.variances, b.blocks[0].rows, 0.0);
  }
  add_variances(a, b, format_.group, rows.variances);
  add_variances(b, a, format_.group, columns.variances);
  std::fill_n(columns.squared_norms, round_up(b.blocks[0].rows, format_.nr), 0.0F);
  return {.rows = rows.squared_norms, .columns = columns.squared_norms};
}

double Guard::judge(Tile tile, float alpha) {
  double share = 0;
  for (int axis = 0; axis < 2; ++axis) {
    const Axis& seen = axis_of(tile, axis);
    const int size = parts_[axis].size(tile[axis]);
    int count = 0;
    for (int i = 0; i < size; ++i) count += fails(seen.variances[i], seen.squared_norms[i], alpha);
    if (count > 0 && !in_doubt_[axis]) in_doubt_[axis] = true;
    share += static_cast<double>(count) / size;
  }
  return share;
}

double Guard::share_of(const Repeats& repeats) const {
  return static_cast<double>(repeats[0].size()) / static_cast<double>(parts_[0].length) +
         static_cast<double>(repeats[1].size()) / static_cast<double>(parts_[1].length);
}

Guard::Repeats Guard::repeats(float alpha) const {
  const Repeats all_that_fail = {failing(0, alpha, {}), failing(1, alpha, {})};
  Repeats best = all_that_fail;
  // A few bad rows can make every column fail. It is then cheaper to repeat the whole parts that
  // hold those rows, and to judge the columns by the other parts alone. So too with the axes
  // swapped.
  for (int axis = 0; axis < 2 && !best[0].empty() && !best[1].empty(); ++axis) {
    Repeats other;
    Parts repeated;
    for (std::int64_t part = 0; part < parts_[axis].count; ++part) {
      const auto begin = static_cast<int>(parts_[axis].start(part));
      const int end = begin + parts_[axis].size(part);
      const auto first_bad = std::ranges::lower_bound(all_that_fail[axis], begin);
      repeated[part] = first_bad != all_that_fail[axis].end() && *first_bad < end;
      for (int i = begin; repeated[part] && i < end; ++i) other[axis].push_back(i);
    }
    other[1 - axis] = failing(1 - axis, alpha, repeated);
    if (share_of(other) < share_of(best)) best = std::move(other);
  }
  return best;
}

std::vector<int> Guard::failing(int axis, float alpha, const Parts& left_out) const {
  std::vector<int> found;
  for (std::int64_t part = 0; in_doubt_[axis] && part < parts_[axis].count; ++part) {
    const int size = parts_[axis].size(part);
    double variances[kTileColumns] = {};
    double squared_norms[kTileColumns] = {};
    for (std::int64_t across = 0; across < parts_[1 - axis].count; ++across) {
      if (left_out[across]) continue;
      const Axis& seen = axis_of(axis == 0 ? Tile{part, across} : Tile{across, part}, axis);
      for (int i = 0; i < size; ++i) {
        variances[i] += seen.variances[i];
        squared_norms[i] += seen.squared_norms[i];
      }
    }
    for (int i = 0; i < size; ++i) {
      if (fails(variances[i], squared_norms[i], alpha))
        found.push_back(static_cast<int>(parts_[axis].start(part)) + i);
    }
  }
  return found;
}

}  // namespace ampengine::kernels::cpu
