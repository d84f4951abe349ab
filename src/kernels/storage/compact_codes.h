// How compact state is stored and rounded. docs/memory.md gives the reasons.
#pragma once

#include <cstdint>

#include "kernels/hash.h"
#include "kernels/number_formats.h"

namespace ampengine::kernels {

/// How many elements, adjacent in memory, form a group that shares its quantisation scales.
inline constexpr int kGroupSize = 32;

/// A first moment m with scale s is the code 127 * 2x / (1 + |x|) for x = m / s, from -127 to 127.
inline constexpr float kFirstCodeSpan = 254;
/// The root r of a second moment is the code 255 r / s, from 1 to 255. It is never rounded to 0,
/// which would leave Adam dividing by eps alone.
inline constexpr float kRootCodeSpan = 255;

/// Between these bounds no reciprocal or square overflows.
inline constexpr float kLeastScale = 0x1p-90F;
inline constexpr float kLargestMoment = 0x1p63F;
/// A new scale for the roots leaves them this much room to grow.
inline constexpr float kRootHeadroom = 1.0625F;

/// 2^32 over the golden ratio. Its multiples spread evenly over the 32-bit words.
inline constexpr std::uint32_t kGoldenStride = 0x9e3779b9U;

/// The random part of one step's rounding. The seed is fixed, so that all ranks round alike.
AMPENGINE_INLINE std::uint32_t dither_key(std::int64_t step) {
  return static_cast<std::uint32_t>(split_mix(0, step));
}

/// A group has this many random words, which its elements take in turn.
inline constexpr std::uint32_t kDitherPeriod = 8;

/// The random words of a group's elements from its `first` on. Bits 0 to 7 round the weight, 0 to
/// 15 the first moment, and the rest the root. As the key is uniform and new each step, so is each
/// word.
template <class Lanes>
AMPENGINE_INLINE auto dither_words(std::uint32_t group_key, int first) {
  return ((Lanes::lane_numbers() + static_cast<std::uint32_t>(first)) & (kDitherPeriod - 1)) *
             kGoldenStride +
         group_key;
}

/// What rounds a group's decayed scale, in the low 16 bits. The decay does not depend on the data,
/// so an even sequence can serve, whose errors cancel where random ones would add up.
AMPENGINE_INLINE std::uint32_t scale_dither(std::int64_t step) {
  return (static_cast<std::uint32_t>(step) * kGoldenStride) >> 16U;
}

/// A bf16 weight and a signed remainder are the top 24 bits of an fp32 value.
template <class Lanes, class Floats, class Words>
AMPENGINE_INLINE Floats with_remainder(const Floats& weight, const Words& remainder) {
  // A weight that the user set to 0 or infinity can make a NaN of the old remainder.
  return Lanes::unless_nan(Lanes::from_bits(Lanes::bits(weight) + (remainder << 8U)), weight);
}

template <class Lanes, class Words>
AMPENGINE_INLINE auto first_moment_of(const Words& code, float scale) {
  const auto signed_code = Lanes::to_floats(code);
  return signed_code * scale /
         (decltype(signed_code){} + kFirstCodeSpan - Lanes::magnitude(signed_code));
}

template <class Lanes, class Words>
AMPENGINE_INLINE auto root_of(const Words& code, float scale) {
  return Lanes::to_floats(code) * (scale * (1 / kRootCodeSpan));
}

// Codes are formed with 16 bits of fraction, to which the dither is added. Each is byte 2 of the
// result. The moments must be within their scales.
template <class Lanes, class Floats, class Words>
AMPENGINE_INLINE Words first_moment_code(const Floats& m, float scale, const Words& dither) {
  return Lanes::to_whole(m / (Lanes::magnitude(m) + scale) * (kFirstCodeSpan * 0x1p16F) +
                         Lanes::to_floats(dither & 0xffffU));
}

template <class Lanes, class Floats, class Words>
AMPENGINE_INLINE Words root_code(const Floats& root, float scale, const Words& dither) {
  constexpr float kTop = kRootCodeSpan * 0x1p16F - 4;  // so that no rounding error makes it 256
  return Lanes::to_whole(
      Lanes::at_least(root * (kTop / scale) + Lanes::to_floats(dither >> 16U), 0x1p16F));
}

/// A value for each of the two moments: the moments themselves, their scales, or their peaks.
template <class Floats>
struct Moments {
  Floats first;
  Floats root;  ///< Of the second moment.
};

/// Clamps moments to the range of the codes. A NaN is dropped here, but has reached the weight.
template <class Lanes, class Floats>
AMPENGINE_INLINE Moments<Floats> within(const Moments<Floats>& moments,
                                        const Moments<float>& most = {kLargestMoment,
                                                                      kLargestMoment}) {
  return {.first = Lanes::at_least(Lanes::at_most(moments.first, most.first), -most.first),
          .root = Lanes::at_most(moments.root, most.root)};
}

AMPENGINE_INLINE Moments<float> larger(const Moments<float>& a, const Moments<float>& b) {
  return {.first = a.first > b.first ? a.first : b.first,
          .root = a.root > b.root ? a.root : b.root};
}

// In the functions below, each lane is a group. Its two bf16 scales are stored in one word.

template <class Lanes, class Words>
AMPENGINE_INLINE Moments<typename Lanes::Floats> scales_of(const Words& stored) {
  return {.first = Lanes::from_bits(stored << 16U), .root = Lanes::from_bits(stored & 0xffff0000U)};
}

template <class Lanes, class Floats>
AMPENGINE_INLINE auto stored_scales(const Moments<Floats>& scales, std::uint32_t dither) {
  return (Lanes::bits(scales.first) >> 16U) | ((Lanes::bits(scales.root) + dither) & 0xffff0000U);
}

/// Rounded up to bf16.
template <class Lanes, class Floats>
AMPENGINE_INLINE Floats scale_above(const Floats& peak) {
  return Lanes::from_bits((Lanes::bits(Lanes::at_least(peak, kLeastScale)) + 0xffffU) &
                          0xffff0000U);
}

/// The scales that new codes refer to. While the roots fit, their scale decays as they do, so that
/// a code changes only by what its gradient adds.
template <class Lanes, class Floats>
AMPENGINE_INLINE Moments<Floats> next_scales(const Moments<Floats>& decayed,
                                             const Moments<Floats>& peaks) {
  const auto fits = Lanes::at_least(peaks.root, kLeastScale) <= decayed.root;
  return {.first = scale_above<Lanes>(peaks.first),
          .root = fits ? decayed.root : scale_above<Lanes>(peaks.root * kRootHeadroom)};
}

}  // namespace ampengine::kernels
