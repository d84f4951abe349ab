// The layers that work a row at a time, each written once for SIMD and CUDA.
//
// A kernel is a struct of pointers and sizes. Its `run<Stored>(team, item)` does one item, usually
// one row. A *team* is whatever shares that row: the lanes of a CPU thread's vectors
// (cpu/simd_team.h), or threads of a CUDA block (cuda/block_team.h). It offers:
//
//   over(width, body)   Calls `body(at)` for each of the caller's pieces of the row. `at.load(row,
//                       padding)` gives a piece as fp32 `Floats`, and `at.store(row, floats)`
//                       rounds it. A caller gets the same pieces each time, so it may read back
//                       what it stored.
//   sum(x), max(x)      Over the whole team, which all get the result. Only with `kReduces`.
//   sync()              Orders the team's accesses to memory. Only with `kReduces`.
//   is_first()          True for one caller, who writes a row's scalars.
#pragma once

#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels {

/// A CUDA grid holds no more blocks, and a row's number fits 32 bits.
inline constexpr std::int64_t kMostRows = INT32_MAX;

/// What a launcher must know of a kernel's work. Nothing is empty.
struct Rows {
  Dtype dtype;  ///< fp32, fp16 or bf16.
  std::int64_t count;
  std::int64_t width;
  std::int64_t per_item = 1;

  [[nodiscard]] AMPENGINE_INLINE std::int64_t items() const {
    return (count + per_item - 1) / per_item;
  }
};

/// A CUDA thread moves this many elements at once, if all rows start at a multiple of 16 bytes.
inline constexpr int kPieceWidth = 8;

/// For a kernel's `aligned()`. Null pointers count as aligned.
template <class... T>
AMPENGINE_INLINE bool start_aligned(const T*... arrays) {
  return (reinterpret_cast<std::uintptr_t>(arrays) | ...) % 16 == 0;
}
template <class... T>
AMPENGINE_INLINE bool stay_aligned(T... strides) {
  return (strides | ...) % kPieceWidth == 0;
}

/// Row `row` of an array that may be null.
template <class Stored>
AMPENGINE_INLINE Stored* row_of(void* array, std::int64_t row, std::int64_t stride) {
  return array == nullptr ? nullptr : static_cast<Stored*>(array) + row * stride;
}

}  // namespace ampengine::kernels
