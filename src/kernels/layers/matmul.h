// A matmul that reads fp32, fp16 or bf16, sums in fp32 and rounds once. BLAS libraries
// would need whole fp32 copies of 16-bit operands; this converts while it packs cache blocks.
#pragma once

#include <cstdint>

#include "kernels/cpu/threads.h"
#include "kernels/number_formats.h"

namespace ampengine::kernels::cpu {

struct InstructionSet;

/// A batch of matrices. Strides count elements, and may be 0. fp64 is not supported.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::kF32;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::int64_t batch_stride = 0;
};

/// out = alpha a b + beta addend, where a is rows x depth and b is depth x columns.
struct GemmProblem {
  Matrix a = {};
  Matrix b = {};
  Matrix addend = {};  ///< Optional. It may be `out` itself.
  Matrix out = {};     ///< Its column stride is 1.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;  ///< At least 1.
  std::int64_t batches = 1;
  float alpha = 1;
  float beta = 1;
  /// Whether alpha a b becomes infinite past fp16's range, though `out` may be fp32.
  bool overflows_as_fp16 = false;
};

/// How a tile gets its columns of `b` in packed form.
enum class PackedB : std::uint8_t {
  kOneBlockAtATime,  ///< Each block of the depth takes the place of the last.
  kPackAndKeep,      ///< All of the depth fits in the scratch, and stays there.
  kKept,             ///< The thread's last tile had the same columns, and kept them.
};

/// One thread's piece of the output.
struct Tile {
  std::int64_t batch;
  std::int64_t first_row;
  std::int64_t first_column;
  int rows;
  int columns;
  PackedB packed_b;
};

// A block of `a` stays in the level 2 cache, and a strip of `b` in the level 1 cache. The sizes
// across are multiples of every instruction set's register block.
inline constexpr int kDepthBlock = 256;  ///< In words; see operand_formats.h.
inline constexpr int kRowBlock = 144;
inline constexpr int kMostTileRows = 576;
inline constexpr int kMostTileColumns = 768;
/// From one packed row of `a` to the next. Not a power of two, so that the rows of a register block
/// fall into different cache sets.
inline constexpr int kRowPitch = kDepthBlock + 16;

/// More than this was no faster, as it leaves the caches.
inline constexpr int kPackedBWords = 2 * kMostTileColumns * kDepthBlock;

/// One thread's working memory. The slack after each array lets packing write whole vectors.
struct alignas(64) TileScratch {
  float a[kRowBlock * kRowPitch + 16];
  float b[kPackedBWords + 16];
  float sums[kMostTileRows * kMostTileColumns];
};

/// Each element's sum is formed in one order, so the result does not depend on the thread count.
void matmul(const InstructionSet& set, const Threads& threads, const GemmProblem& gemm);

}  // namespace ampengine::kernels::cpu
