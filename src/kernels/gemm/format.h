// An operand format says how a matmul's operands are packed and multiplied. Each is one file, which
// fills in one `GemmFormat`: fp32_format.h, bf16_format.h, int16_format.h and int8_format.h.
//
// Both operands are seen as rows that run along K: the M rows of A, and the N columns of B. A block
// of `kc` values of each row is packed into strips of 32-bit words, (strips, words, rows in a
// strip). A strip of A is one vector wide, and a strip of B two.
#pragma once

#include <cstddef>

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/matrix.h"

namespace ampengine::kernels::cpu {

/// Some rows of an operand, packed for `kc` values of K from `k` on.
struct PackedBlock {
  float* words;
  int rows;
  std::int64_t k;
  int kc;
  // Formats with scales fill these two, which are (groups along K, `scale_stride`).
  float* scales;   ///< What a step of the integers is worth. It is 0 where all values are.
  float* squares;  ///< The integers' squared L2 norm; in int8's B, where their int32 sums start.
  std::ptrdiff_t scale_stride;
};

struct GemmFormat {
  const char* name;
  int mr;  ///< The register tile has `mr` rows and `nr` columns.
  int nr;
  int kc;  ///< The most values of K in a block.
  int values_per_word;
  int k_unit = 1;  ///< A block is padded with zeros to a multiple of this many values.
  int group;       ///< How many values of a row share a scale, or 0.
  /// The guard accepts an estimated error up to this share of a row's or a column's L2 norm. With
  /// 0, there is no guard.
  float tolerance;

  /// `from` is (rows, kc), in the problem's type. These return false if the format cannot hold it.
  bool (*pack_a)(const Matrix& from, const PackedBlock& to);
  bool (*pack_b)(const Matrix& from, const PackedBlock& to);
  /// Multiplies `sums.rows` rows of `a`, from `row` on, by all rows of `b`. It sets whole register
  /// tiles of the sums or, with `accumulate`, adds to them.
  void (*multiply)(const PackedBlock& a, const PackedBlock& b, int row, const TileSums& sums,
                   bool accumulate);

  [[nodiscard]] bool is_guarded() const { return tolerance > 0; }
};

}  // namespace ampengine::kernels::cpu
