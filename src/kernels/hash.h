#pragma once

#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels {

/// Draw number `count` of SplitMix64 (Steele, Lea and Flood, 2014).
AMPENGINE_INLINE std::uint64_t split_mix(std::uint64_t seed, std::int64_t count) {
  std::uint64_t z = seed + static_cast<std::uint64_t>(count) * 0x9e3779b97f4a7c15U;
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
  return z ^ (z >> 31U);
}

/// MurmurHash3's 32-bit finaliser.
template <class Words>
AMPENGINE_INLINE Words murmur_mix(Words h) {
  h = (h ^ (h >> 16U)) * 0x85ebca6bU;
  h = (h ^ (h >> 13U)) * 0xc2b2ae35U;
  return h ^ (h >> 16U);
}

}  // namespace ampengine::kernels
