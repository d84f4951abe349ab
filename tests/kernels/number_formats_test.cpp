#include "kernels/number_formats.h"

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

/// Every 16-bit value, and the floats at and next to each tie between two of them.
template <class Ours, class Theirs>
void check_against_libtorch() {
  for (std::uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const auto value = static_cast<float>(Theirs(bits, Theirs::from_bits()));
    const float widened = kernels::widen(Ours{static_cast<std::uint16_t>(bits)});
    Ours narrowed{};
    if (std::isnan(value)) {
      kernels::narrow(value, narrowed);
      ASSERT_TRUE(std::isnan(widened) && std::isnan(kernels::widen(narrowed))) << bits;
      continue;
    }
    ASSERT_EQ(std::bit_cast<std::uint32_t>(widened), std::bit_cast<std::uint32_t>(value)) << bits;
    const auto next = static_cast<float>(Theirs(bits + 1, Theirs::from_bits()));
    const auto previous = static_cast<float>(Theirs(bits - 1, Theirs::from_bits()));
    const float tie = value + (std::isfinite(next) ? next - value : value - previous) / 2;
    for (const float x : {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, tie * 2)}) {
      if (std::isnan(x)) continue;
      kernels::narrow(x, narrowed);
      ASSERT_EQ(narrowed.bits, Theirs(x).x) << x;
    }
  }
}

TEST(NumberFormats, Fp16MatchesLibTorch) { check_against_libtorch<kernels::F16, c10::Half>(); }
TEST(NumberFormats, Bf16MatchesLibTorch) { check_against_libtorch<kernels::BF16, c10::BFloat16>(); }

}  // namespace
}  // namespace ampengine::test
