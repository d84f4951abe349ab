// Finds the rows and columns of a panel for which a format with shared scales was not exact enough.
//
// A shared scale loses what is small beside its neighbours. That is harmless unless the other
// operand picks those small values out, and then the result is small beside the operands. So the
// guard estimates each row's and each column's error from the scales, and compares it with the
// norm of what came out.
//
// Dithered rounding to multiples of s has an error of mean 0 and variance s^2 / 6. For one group,
// the product of rows a and b thus has an error of variance (s_a^2 |b|^2 + |a|^2 s_b^2) / 6.
#pragma once

#include <atomic>
#include <cmath>
#include <vector>

#include "kernels/gemm/packed_operand.h"

namespace ampengine::kernels::cpu {

class Guard {
 public:
  /// One tile's rows, or its columns.
  struct Axis {
    alignas(64) float squared_norms[kTileColumns];
    double variances[kTileColumns];  ///< Of the errors, over the stages so far.
  };
  using Scratch = std::array<std::array<Axis, 2>, kMostTiles>;

  /// The panel's tiles are all pairs of a part of `rows` and a part of `columns`.
  Guard(const GemmFormat& format, const Partition& rows, const Partition& columns, Scratch& scratch)
      : format_(format), parts_{rows, columns}, scratch_(scratch) {}

  /// A tile's part of the rows, and its part of the columns.
  using Tile = std::array<std::int64_t, 2>;

  /// Counts the errors of a tile's stage. Returns where the epilogue must put the tile's norms.
  SquaredNorms add_stage(Tile tile, const Stage& stage, const PackedPart& a, const PackedPart& b);
  /// Once they are there: the share of the tile's rows plus that of its columns that would fail if
  /// the tile were the whole panel. `alpha` is the factor that the norms include.
  double judge(Tile tile, float alpha);

  /// The panel's rows, and its columns, that must be worked out again in fp32.
  using Repeats = std::array<std::vector<int>, 2>;
  /// Once all tiles have been judged in the last stage.
  [[nodiscard]] Repeats repeats(float alpha) const;
  /// How much of the panel they are. An element in both a row and a column counts twice.
  [[nodiscard]] double share_of(const Repeats& repeats) const;

 private:
  using Parts = std::bitset<kMostTiles>;

  /// The rows (axis 0) or columns (axis 1) that fail, leaving out these parts of the other axis.
  [[nodiscard]] std::vector<int> failing(int axis, float alpha, const Parts& left_out) const;
  [[nodiscard]] Axis& axis_of(Tile tile, int axis) const {
    return scratch_[tile[0] * parts_[1].count + tile[1]][axis];
  }
  [[nodiscard]] bool fails(double variance, double squared_norm, double alpha) const {
    // A norm that overflowed, or that an addend made NaN, vouches for nothing.
    const double allowed = squared_norm * format_.tolerance * format_.tolerance;
    return !(variance * (alpha * alpha) <= allowed && allowed < HUGE_VAL);
  }

  const GemmFormat& format_;
  std::array<Partition, 2> parts_;
  Scratch& scratch_;
  /// Whether any tile saw a failure. If none did, the sums over the tiles cannot fail either.
  std::array<std::atomic<bool>, 2> in_doubt_ = {};
};

}  // namespace ampengine::kernels::cpu
