#pragma once

#include "kernels/cpu/instruction_set.h"
#include "kernels/gemm/quantized.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class SimdDequantize {
 public:
  /// Writes a dense (rows, kc) matrix. The block's K runs along the stored rows.
  static void run(const QuantizedMatrix& from, const Block& block, Array to) {
    with_type(to.data, to.dtype, [&](auto* out) {
      from.bits == 8 ? decode<8>(from, block, out) : decode<4>(from, block, out);
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;

  template <int Bits, class S>
  __attribute__((noinline, flatten)) static void decode(const QuantizedMatrix from,
                                                        const Block block, S* out) {
    constexpr int kAhead = 8;  // rows; each is too short for the processor to see it coming
    const std::int64_t row_bytes = from.groups * bytes_in_group(Bits);
    for (int row = 0; row < block.rows; ++row) {
      const std::uint8_t* group = from.data + (block.row + row) * row_bytes +
                                  block.k / kQuantizedGroup * bytes_in_group(Bits);
      auto skipped = static_cast<int>(block.k % kQuantizedGroup);
      for (int left = block.kc; left > 0; group += bytes_in_group(Bits), skipped = 0) {
        __builtin_prefetch(group + kAhead * row_bytes);
        const int count = left < kQuantizedGroup - skipped ? left : kQuantizedGroup - skipped;
        if (count == kQuantizedGroup) {
          decode_group<Bits>(group, out);
        } else {
          S whole[kQuantizedGroup];
          decode_group<Bits>(group, whole);
          memcpy(out, whole + skipped, sizeof(S) * static_cast<std::size_t>(count));
        }
        out += count;
        left -= count;
      }
    }
  }

  template <int Bits, class S>
  static AMPENGINE_INLINE void decode_group(const std::uint8_t* group, S* to) {
    BF16 stored{};
    memcpy(&stored, group, kScaleBytes);
    const float scale = widen(stored);
    const std::uint8_t* const codes = group + kScaleBytes;
    AMPENGINE_UNROLL
    for (int i = 0; i < kQuantizedGroup * Bits / 8; i += Lanes::kWidth) {
      if constexpr (Bits == 8) {
        const auto* const integers = reinterpret_cast<const std::int8_t*>(codes + i);
        Lanes::store(to + i, Lanes::to_floats(Isa::load_bytes(integers)) * scale);
      } else {
        const typename Isa::Words both = Isa::load_bytes(codes + i);
        Lanes::store(to + i, level_of(Lanes::to_floats((both & 15U) - 8U)) * scale);
        Lanes::store(to + i + kQuantizedGroup / 2,
                     level_of(Lanes::to_floats((both >> 4U) - 8U)) * scale);
      }
    }
  }
};

}  // namespace ampengine::kernels::cpu
