// As on a GPU, every NaN becomes 0x7fff.
#pragma once

#include "cuda_runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's names
using __half = _Float16;

inline __half __ushort_as_half(std::uint16_t bits) { return std::bit_cast<__half>(bits); }
inline std::uint16_t __half_as_ushort(__half value) { return std::bit_cast<std::uint16_t>(value); }
inline float __half2float(__half value) { return value; }
inline __half __float2half_rn(float value) {
  return std::isnan(value) ? __ushort_as_half(0x7fff) : static_cast<__half>(value);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
