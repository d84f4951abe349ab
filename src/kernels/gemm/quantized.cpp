#include "kernels/gemm/quantized.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <tuple>

#include "kernels/cpu/instruction_set.h"

namespace ampengine::kernels::cpu {
namespace {

using Values = std::span<const float, kQuantizedGroup>;

/// A scale as it is stored. One too small to invert becomes 0.
struct Scale {
  explicit Scale(float wanted) {
    narrow(std::abs(wanted) < 0x1p-120F ? 0 : wanted, stored);
    inverse = widen(stored) == 0 ? 0 : 1 / widen(stored);
  }
  BF16 stored{};
  float inverse;
};

/// Magnitudes order as their bits do, and a compiler vectorizes comparisons of integers alone.
std::int32_t magnitude_bits(float value) { return std::bit_cast<std::int32_t>(value) & INT32_MAX; }

/// The nearest integer from `-most` to `most`. The clamp also keeps a compiler from fusing the
/// caller's product with the sum, which would give other codes on some processors.
int rounded(float value, float most) {
  constexpr float kShift = 0x1.8p23F;  // adding it leaves no fraction
  const auto size = std::bit_cast<float>(std::min(magnitude_bits(value), magnitude_bits(most)));
  return static_cast<int>(std::copysign(size, value) + kShift - kShift);
}

float largest_magnitude(Values values) {
  std::int32_t most = 0;
  for (const float value : values) most = std::max(most, magnitude_bits(value));
  return std::bit_cast<float>(most);
}

/// The 4-bit code that is nearest to a value in scales.
class Codebook {
 public:
  Codebook() {
    for (int i = 0, code = 0; i <= 2 * kMost; ++i) {
      while (code < 15 && level_of(code - 8) + level_of(code - 7) < 2 * kStep * (i - kMost)) ++code;
      codes_[i] = static_cast<std::uint8_t>(code);
    }
  }
  [[nodiscard]] int code(float value) const {
    return codes_[kMost + rounded(value / kStep, kMost)];
  }

 private:
  static constexpr int kStep = 4;
  static constexpr int kMost = 512;
  std::array<std::uint8_t, 2 * kMost + 1> codes_{};
};

Scale encode_8_bits(Values values, float extreme, std::uint8_t* codes) {
  const Scale scale(extreme / 127);
  std::array<int, kQuantizedGroup> levels{};  // apart from `codes`, which might alias the values
  for (std::size_t i = 0; i < levels.size(); ++i)
    levels[i] = rounded(values[i] * scale.inverse, 127);
  for (const int level : levels) *codes++ = static_cast<std::uint8_t>(level);
  return scale;
}

/// The extreme value goes near the level that is furthest from 0, whichever its sign. Of a few such
/// scales, the one with the least squared error is kept.
Scale encode_4_bits(Values values, float extreme, std::uint8_t* codes) {
  static const Codebook book;
  Scale best(0);
  double least = HUGE_VAL;
  for (const float reach : {-1.0F, -0.94F, -0.88F, -1.06F, -1.12F, 0.82F, 0.88F}) {
    const Scale scale(extreme / (reach * static_cast<float>(-level_of(-8))));
    double squares = 0;
    for (const float value : values) {
      // The product is exact, so it does not matter whether the compiler fuses it.
      const float error =
          value -
          static_cast<float>(level_of(book.code(value * scale.inverse) - 8)) * widen(scale.stored);
      squares += static_cast<double>(error) * error;
    }
    if (squares < least) std::tie(least, best) = std::pair(squares, scale);
  }
  constexpr int kHalf = kQuantizedGroup / 2;
  for (int i = 0; i < kHalf; ++i) {
    codes[i] = static_cast<std::uint8_t>(book.code(values[i] * best.inverse) +
                                         16 * book.code(values[i + kHalf] * best.inverse));
  }
  return best;
}

}  // namespace

bool quantize_group(const float* values, int bits, std::uint8_t* to) {
  const Values group(values, kQuantizedGroup);
  const float largest = largest_magnitude(group);
  if (std::isnan(largest) || largest >= 0x1p127F) return false;
  const auto is_extreme = [&](float value) { return std::abs(value) == largest; };
  const Scale scale =
      bits == 8 ? encode_8_bits(group, largest, to + kScaleBytes)
                : encode_4_bits(group, *std::ranges::find_if(group, is_extreme), to + kScaleBytes);
  std::memcpy(to, &scale.stored, kScaleBytes);
  return true;
}

Matrix QuantizedSource::read(const InstructionSet& set, const Block& block, float* scratch) const {
  const Block stored = is_transposed_ ? Block{0, block.k, block.kc, block.row, block.rows} : block;
  set.dequantize(matrix_, stored, {scratch, dtype_});
  const Matrix decoded{scratch, dtype_, stored.kc, 1};
  return is_transposed_ ? decoded.t() : decoded;
}

}  // namespace ampengine::kernels::cpu
