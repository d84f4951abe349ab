#pragma once

#include <cstdint>

#include "kernels/portability.h"

namespace ampengine::kernels::cpu {

/// A dropout mask for one run of elements. It is a hash of seed, run and index, so backward makes
/// it again instead of storing it, and it is the same on any instruction set and thread count.
struct DropoutMask {
  /// `chance` of being dropped, at least 0 and below 1.
  AMPENGINE_INLINE DropoutMask(double chance, std::uint64_t seed, std::int64_t run)
      : threshold(static_cast<std::uint32_t>(chance * 0x1p32)),
        scale(static_cast<float>(1 / (1 - chance))) {
    // SplitMix64's output function (Steele, Lea and Flood, 2014).
    std::uint64_t z = seed + static_cast<std::uint64_t>(run) * 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
    z ^= z >> 31U;
    first_key = static_cast<std::uint32_t>(z);
    second_key = static_cast<std::uint32_t>(z >> 32U);
  }

  /// 0 or `scale` for each of the elements from `first` on.
  template <class Floats, class Words>
  [[nodiscard]] AMPENGINE_INLINE Floats factors(std::int64_t first) const {
    if (threshold == 0) return Floats{} + scale;
    Words lanes = {};
    for (std::uint32_t i = 0; i < sizeof(Words) / sizeof(i); ++i) lanes[i] = i;
    const Words draws =
        mix(mix(lanes + (static_cast<std::uint32_t>(first) + first_key)) ^ second_key);
    return draws >= threshold ? Floats{} + scale : Floats{};
  }

  std::uint32_t threshold;
  float scale;
  std::uint32_t first_key = 0;
  std::uint32_t second_key = 0;

 private:
  /// MurmurHash3's 32-bit finaliser.
  template <class Words>
  static AMPENGINE_INLINE Words mix(Words h) {
    h = (h ^ (h >> 16U)) * 0x85ebca6bU;
    h = (h ^ (h >> 13U)) * 0xc2b2ae35U;
    return h ^ (h >> 16U);
  }
};

}  // namespace ampengine::kernels::cpu
