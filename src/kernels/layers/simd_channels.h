// The two passes of batch and group norms, each for forward and backward: sums for each channel,
// and a linear function with factors for each channel.
#pragma once

#include <cstdint>

#include "kernels/layers/images.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class SimdChannels {
 public:
  /// Sets each channel's sums of g and of g d, where g is the gradient or, without one, d. A block
  /// should have no more than some thousand rows, as those are added in fp32.
  static void sums(const ChannelBlock& block, double* of_g, double* of_gd) {
    with_grad_or_not(block, [&]<bool HasGrad, class S>(const S* x, const S* grad) {
      block.length == 1 ? sum_columns<HasGrad>(block, x, grad, of_g, of_gd)
                        : sum_planes<HasGrad>(block, x, grad, of_g, of_gd);
    });
  }

  static void apply(const ChannelBlock& block, const ChannelFactors& factors, void* out) {
    with_grad_or_not(block, [&]<bool HasGrad, class S>(const S* x, const S* grad) {
      apply_to<HasGrad>(block, factors, x, grad, static_cast<S*>(out));
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;

  static AMPENGINE_INLINE void with_grad_or_not(const ChannelBlock& block, const auto& use) {
    with_type(block.x, block.dtype, [&]<class S>(const S* x) {
      if constexpr (!std::is_same_v<S, float>) {  // LibTorch keeps fp32 inputs
        if (block.grad == nullptr) return use.template operator()<false>(x, x);
        use.template operator()<true>(x, static_cast<const S*>(block.grad));
      }
    });
  }

  template <bool HasGrad, class S>
  __attribute__((flatten)) static void sum_planes(const ChannelBlock block, const S* x,
                                                  const S* grad, double* of_g, double* of_gd) {
    constexpr std::int64_t kLongestSum = 32 * Lanes::kWidth;
    for (std::int64_t c = 0; c < block.channels; ++c) {
      const float centre = block.centres[c];
      of_g[c] = of_gd[c] = 0;
      for (std::int64_t first = 0; first < block.length; first += kLongestSum) {
        const std::int64_t left = block.length - first;
        Floats sum = {};
        Floats products = {};
        for (std::int64_t row = 0; row < block.rows; ++row) {
          const std::int64_t at = row * block.row_stride + c * block.length + first;
          Lanes::over_vectors(left < kLongestSum ? left : kLongestSum, [&](auto i, auto count) {
            const Floats d = Lanes::load(x + at + i, count, centre) - centre;
            const Floats g = HasGrad ? Lanes::load(grad + at + i, count, 0) : d;
            sum += g;
            products += g * d;
          });
        }
        of_g[c] += sum_of_lanes(sum);
        of_gd[c] += sum_of_lanes(products);
      }
    }
  }

  template <bool HasGrad, class S>
  __attribute__((flatten)) static void sum_columns(const ChannelBlock block, const S* x,
                                                   const S* grad, double* of_g, double* of_gd) {
    Lanes::over_vectors(block.channels, [&](std::int64_t c, auto count) {
      const Floats centre = Lanes::load(block.centres + c, count, 0);
      Floats sum = {};
      Floats products = {};
      for (std::int64_t row = 0, at = c; row < block.rows; ++row, at += block.row_stride) {
        const Floats d = Lanes::load(x + at, count, 0) - centre;
        const Floats g = HasGrad ? Lanes::load(grad + at, count, 0) : d;
        sum += g;
        products += g * d;
      }
      for (int i = 0; i < count; ++i) {
        of_g[c + i] = sum[i];
        of_gd[c + i] = products[i];
      }
    });
  }

  template <bool HasGrad, class S>
  __attribute__((flatten)) static void apply_to(const ChannelBlock block,
                                                const ChannelFactors factors, const S* x,
                                                const S* grad, S* out) {
    const auto one = [&](std::int64_t at, auto count, const auto& of_channel) {
      Floats y = (Lanes::load(x + at, count, 0) - of_channel(0)) * of_channel(1) + of_channel(2);
      if constexpr (HasGrad) y += Lanes::load(grad + at, count, 0) * of_channel(3);
      Lanes::store(out + at, count, y);
    };
    const float* const arrays[] = {block.centres, factors.of_input, factors.offset,
                                   factors.of_grad};
    for (std::int64_t row = 0, first = 0; row < block.rows; ++row, first += block.row_stride) {
      if (block.length == 1) {
        Lanes::over_vectors(block.channels, [&](std::int64_t c, auto count) {
          one(first + c, count, [&](int n) { return Lanes::load(arrays[n] + c, count, 0); });
        });
        continue;
      }
      for (std::int64_t c = 0; c < block.channels; ++c) {
        const float own[] = {arrays[0][c], arrays[1][c], arrays[2][c], HasGrad ? arrays[3][c] : 0};
        Lanes::over_vectors(block.length, [&](std::int64_t i, auto count) {
          one(first + c * block.length + i, count, [&](int n) { return own[n]; });
        });
      }
    }
  }
};

}  // namespace ampengine::kernels::cpu
