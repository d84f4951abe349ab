#pragma once

#include <cstdint>

#include "kernels/hash.h"

namespace ampengine::kernels::cpu {

/// A dropout mask for one run of elements. It is a hash of seed, run and index, so backward makes
/// it again instead of storing it, and it is the same on any instruction set and thread count.
struct DropoutMask {
  /// `chance` of being dropped, at least 0 and below 1.
  AMPENGINE_INLINE DropoutMask(double chance, std::uint64_t seed, std::int64_t run)
      : threshold(static_cast<std::uint32_t>(chance * 0x1p32)),
        scale(static_cast<float>(1 / (1 - chance))) {
    *this = for_run(seed, run);
  }

  /// Another mask with the same chance.
  [[nodiscard]] AMPENGINE_INLINE DropoutMask for_run(std::uint64_t seed, std::int64_t run) const {
    const std::uint64_t z = split_mix(seed, run);
    DropoutMask other = *this;
    other.first_key = static_cast<std::uint32_t>(z);
    other.second_key = static_cast<std::uint32_t>(z >> 32U);
    return other;
  }

  /// 0 or `scale` for each of the elements from `first` on.
  template <class Floats, class Words>
  [[nodiscard]] AMPENGINE_INLINE Floats factors(std::int64_t first) const {
    if (threshold == 0) return Floats{} + scale;
    Words lanes = {};
    for (std::uint32_t i = 0; i < sizeof(Words) / sizeof(i); ++i) lanes[i] = i;
    return factors_at<Floats>(lanes + (static_cast<std::uint32_t>(first) + first_key),
                              Words{} + second_key);
  }

  /// Dropout factors where each lane has its own index plus `first_key`, and its own `second_key`.
  template <class Floats, class Words>
  [[nodiscard]] AMPENGINE_INLINE Floats factors_at(Words keyed_indices, Words second_keys) const {
    const Words draws = murmur_mix(murmur_mix(keyed_indices) ^ second_keys);
    return draws >= threshold ? Floats{} + scale : Floats{};
  }

  std::uint32_t threshold;
  float scale;
  std::uint32_t first_key = 0;
  std::uint32_t second_key = 0;
};

}  // namespace ampengine::kernels::cpu
