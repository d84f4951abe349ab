// As on a GPU, every NaN becomes 0x7fff.
#pragma once

#include "cuda_runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's names
struct __nv_bfloat16 {
  std::uint16_t bits;
};

inline std::uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }
inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  if (std::isnan(value)) return {0x7fff};
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto kept = static_cast<std::uint16_t>(bits >> 16U);
  const std::uint32_t dropped = bits & 0xffffU;
  const bool up = dropped > 0x8000U || (dropped == 0x8000U && kept % 2 == 1);
  return {static_cast<std::uint16_t>(up ? kept + 1 : kept)};
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
