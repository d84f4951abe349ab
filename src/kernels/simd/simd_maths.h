// Arithmetic on vectors that several kernels share.
#pragma once

#include <cstddef>
#include <numbers>
#include <utility>

#include "kernels/number_formats.h"

namespace ampengine::kernels::cpu {

/// e^x for x <= 0, within two units in the last place. It is 0 below -80, which keeps slow
/// subnormal numbers out of what follows.
template <class Isa>
AMPENGINE_INLINE typename Isa::Floats exp_of_negative(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  // Adding 1.5 x 2^23 rounds to a whole number n and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const Floats shifted = x * std::numbers::log2e_v<float> + kRounder;
  const Floats n = shifted - kRounder;
  // r = x - n ln 2, with ln 2 in two parts, the first short enough for an exact product.
  // NOLINTNEXTLINE(modernize-use-std-numbers)
  const Floats r = x - n * 0x1.62e4p-1F - n * 0x1.7f7d1cp-20F;
  Floats series = r * (1.0F / 5040) + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  const auto two_to_n = same_bits<Floats>((same_bits<typename Isa::Words>(shifted) + 127U) << 23U);
  return x < -80.0F ? Floats{} : series * two_to_n;
}

template <std::size_t Distance, class Vector, std::size_t... I>
AMPENGINE_INLINE Vector add_lanes_apart(Vector values, std::index_sequence<I...> lanes) {
  values += __builtin_shufflevector(values, values, (I ^ Distance)...);
  if constexpr (Distance > 1) return add_lanes_apart<Distance / 2>(values, lanes);
  return values;
}

template <class Vector>
AMPENGINE_INLINE auto sum_of_lanes(Vector values) {
  constexpr std::size_t kLanes = sizeof(values) / sizeof(values[0]);
  return add_lanes_apart<kLanes / 2>(values, std::make_index_sequence<kLanes>())[0];
}

}  // namespace ampengine::kernels::cpu
