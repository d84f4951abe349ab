#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels::cpu {

/// An instruction set's operations, lane by lane, for the compiler to vectorise as it can.
template <class Types>
struct GenericVectors : Types {
  using Floats = typename Types::Floats;
  using Words = typename Types::Words;
  using Doubles = typename Types::Doubles;

  static Floats load_f16(const F16* from) {
    return each<Floats>([&](int i) { return widen(from[i]); });
  }
  static void store_f16(F16* to, Floats values) {
    for (int i = 0; i < kWidth; ++i) narrow(values[i], to[i]);
  }
  static Words load_halfwords(const BF16* from) {
    return each<Words>([&](int i) { return from[i].bits; });
  }
  static void store_halfwords(BF16* to, Words words) {
    for (int i = 0; i < kWidth; ++i) to[i].bits = static_cast<std::uint16_t>(words[i]);
  }
  static Floats root(Floats x) {
    return each<Floats>([&](int i) { return sqrtf(x[i]); });
  }
  static Doubles low_half(Floats x) {
    return each<Doubles>([&](int i) { return x[i]; });
  }
  static Doubles high_half(Floats x) {
    return each<Doubles>([&](int i) { return x[kWidth / 2 + i]; });
  }

 private:
  static constexpr int kWidth = sizeof(Floats) / sizeof(float);

  template <class Vector, class Lane>
  static Vector each(const Lane& lane) {
    Vector values = {};
    constexpr int kLanes = sizeof(values) / sizeof(values[0]);
    for (int i = 0; i < kLanes; ++i) values[i] = lane(i);
    return values;
  }
};

}  // namespace ampengine::kernels::cpu
