// What becomes of a product's fp32 sums on their way to memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/gemm/matrix.h"

namespace ampengine::kernels::cpu {

/// out = activation(alpha sums + beta addend), rounded once to the type of `out`.
struct Epilogue {
  Matrix out = {};
  Matrix addend = {};  ///< Optional. It may be `out` itself, or a bias with a row stride of 0.
  float alpha = 1;
  float beta = 1;
  /// Makes sums past fp16's range infinite, before alpha and even if `out` is fp32. An fp16
  /// gradient then overflows at the same loss scale on every device.
  bool overflows_as_fp16 = false;
  /// Applies GELU's tanh form to the rounded value, as a separate operator would.
  bool gelu = false;
  Matrix before_gelu = {};  ///< Optional, of the type of `out`: GELU's input, for backward.
  /// Optional: row i of the product is row `row_numbers[i]` of the three matrices above.
  const int* row_numbers = nullptr;
};

/// The fp32 sums of a piece of the result. Their rows are padded to whole vectors.
struct TileSums {
  float* data;
  std::ptrdiff_t stride;
  std::int64_t first_row;  ///< In the result, as is `first_column`.
  std::int64_t first_column;
  int rows;
  int columns;
};

/// Where the epilogue puts the squared L2 norms of a piece's rows, and adds those of its columns,
/// for the guard. Both are null for a format that needs no guard.
struct SquaredNorms {
  float* rows = nullptr;
  float* columns = nullptr;
};

}  // namespace ampengine::kernels::cpu
