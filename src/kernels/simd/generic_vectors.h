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
  /// Each word holds the bits of one fp16 value.
  static Floats widen_f16(Words words) {
    return each<Floats>([&](int i) { return widen(F16{static_cast<std::uint16_t>(words[i])}); });
  }
  static Words load_halfwords(const BF16* from) {
    return each<Words>([&](int i) { return from[i].bits; });
  }
  static void store_halfwords(BF16* to, Words words) {
    for (int i = 0; i < kWidth; ++i) to[i].bits = static_cast<std::uint16_t>(words[i]);
  }
  template <class Byte>
  static Words load_bytes(const Byte* from) {
    return each<Words>([&](int i) { return static_cast<std::uint32_t>(std::int32_t{from[i]}); });
  }
  /// Stores byte number `Which` of each of 32 words.
  template <unsigned Which, class Byte>
  static void store_32_bytes(Byte* to, const Words* words) {
    for (int i = 0; i < 32; ++i)
      to[i] = static_cast<Byte>(words[i / kWidth][i % kWidth] >> (8 * Which));
  }
  /// These two give `b` where either is NaN, as x86 does.
  static Floats min(Floats a, Floats b) { return a < b ? a : b; }
  static Floats max(Floats a, Floats b) { return a > b ? a : b; }
  static bool any_nan_in_32(const Floats* x) {
    bool found = false;
    for (int i = 0; i < 32; ++i) found |= __builtin_isnan(x[i / kWidth][i % kWidth]) != 0;
    return found;
  }
  /// Lane i is the largest lane of `rows[i]`.
  static Words largest_of_each(const Words* rows) {
    return each<Words>([&](int row) {
      std::uint32_t top = 0;
      for (int i = 0; i < kWidth; ++i) top = rows[row][i] > top ? rows[row][i] : top;
      return top;
    });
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
