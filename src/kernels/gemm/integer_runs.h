#pragma once

#include "kernels/gemm/register_tile.h"

namespace ampengine::kernels::cpu {

/// The multiply-adds of the integer formats. A group's products are summed exactly in int32, and
/// then scaled into the fp32 sums.
template <class Isa, class Format>
struct IntegerRuns {
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;

  /// The register tile types its int32 sums as floats, as it does the words.
  static AMPENGINE_INLINE void multiply_add(Floats (&sums)[2], Floats a, Floats left,
                                            Floats right) {
    // GCC keeps an array in memory if assembly names its elements.
    Floats first = sums[0];
    Floats second = sums[1];
    Format::dot(first, second, a, left, right);
    sums[0] = first;
    sums[1] = second;
  }

  static AMPENGINE_INLINE void multiply_run(const PackedBlock& a, const PackedBlock& b, int row,
                                            const TileSums& sums, bool accumulate) {
    using Tile = RegisterTile<IntegerRuns, Isa::kMr>;
    const std::ptrdiff_t words = Format::words(a.kc);
    const typename Tile::Rows rows(a, row, words);
    const std::ptrdiff_t stride = sums.stride;
    for (int column = 0; column < sums.columns; column += Tile::kNr) {
      const float* const strip = b.words + column * words;
      const float* a_scales = a.scales;
      const float* b_scales = b.scales + column;
      const float* starts = b.squares + column;
      float* const to = sums.data + column;
      for (std::ptrdiff_t first = 0; first < words; first += Format::kGroupWords) {
        Tile tile(rows, strip, first,
                  first + Format::kGroupWords < words ? first + Format::kGroupWords : words,
                  Format::kHasStarts ? Lanes::load(starts) : Floats{},
                  Format::kHasStarts ? Lanes::load(starts + Tile::kWidth) : Floats{});
        tile.each([&](auto /*i*/, int j, Floats& x) {
          x = Lanes::to_floats(Lanes::bits(x)) * Lanes::load(b_scales + j);
        });
        if (accumulate || first > 0) {
          tile.each([&](auto i, int j, Floats x) {
            float* const sum = to + i * stride + j;
            Lanes::store(sum, Lanes::load(sum) + x * a_scales[rows.number(i)]);
          });
        } else {
          tile.each([&](auto i, int j, Floats x) {
            Lanes::store(to + i * stride + j, x * a_scales[rows.number(i)]);
          });
        }
        a_scales += a.scale_stride;
        b_scales += b.scale_stride;
        starts += b.scale_stride;
      }
    }
  }
};

}  // namespace ampengine::kernels::cpu
