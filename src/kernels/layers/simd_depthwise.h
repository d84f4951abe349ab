// A convolution in which each channel has a filter of its own, on an image with channels last.
#pragma once

#include <cstdint>

#include "kernels/layers/images.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

template <class Isa>
class SimdDepthwise {
 public:
  /// `filters` is (taps, channels), and `out` (pixels, channels) of the image's type.
  __attribute__((flatten)) static void forward(const Windows& given, const float* filters,
                                               const float* bias, void* out) {
    const Windows in = given;
    with_type(in.image, in.dtype, [&]<class S>(const S* image) {
      for (int first = 0; first < in.pixel_count; first += kTogether) {
        // The last pixel is worked out again where too few are left.
        int pixel[kTogether];
        for (int i = 0; i < kTogether; ++i) pixel[i] = at_most(first + i, in.pixel_count - 1);
        Lanes::over_vectors(in.channels, [&](std::int64_t c, auto count) {
          Floats sums[kTogether];
          for (Floats& sum : sums) sum = Lanes::load(bias + c, count, 0);
          for (int t = 0; t < in.tap_count; ++t) {
            const Floats weight = Lanes::load(filters + t * in.channels + c, count, 0);
            AMPENGINE_UNROLL
            for (int i = 0; i < kTogether; ++i)
              sums[i] +=
                  weight * Lanes::load(image + in.pixels[pixel[i]] + in.taps[t] + c, count, 0);
          }
          AMPENGINE_UNROLL
          for (int i = 0; i < kTogether; ++i)
            Lanes::store(static_cast<S*>(out) + pixel[i] * in.channels + c, count, sums[i]);
        });
      }
    });
  }

  /// Adds to `sums`, which is (taps, channels). `grad` is like `out` above.
  __attribute__((flatten)) static void filter_gradient(const Windows& given, const void* grad,
                                                       float* sums) {
    constexpr int kTaps = 3;
    const Windows in = given;
    with_type(in.image, in.dtype, [&]<class S>(const S* image) {
      Lanes::over_vectors(in.channels, [&](std::int64_t c, auto count) {
        for (int first = 0; first < in.tap_count; first += kTaps) {
          const S* tap[kTaps];
          for (int t = 0; t < kTaps; ++t)
            tap[t] = image + in.taps[at_most(first + t, in.tap_count - 1)] + c;
          Floats added[kTaps] = {};
          for (int p = 0; p < in.pixel_count; ++p) {
            const Floats g =
                Lanes::load(static_cast<const S*>(grad) + p * in.channels + c, count, 0);
            AMPENGINE_UNROLL
            for (int t = 0; t < kTaps; ++t)
              added[t] += g * Lanes::load(tap[t] + in.pixels[p], count, 0);
          }
          for (int t = 0; t < kTaps && first + t < in.tap_count; ++t) {
            float* const sum = sums + (first + t) * in.channels + c;
            Lanes::store(sum, count, Lanes::load(sum, count, 0) + added[t]);
          }
        }
      });
    });
  }

 private:
  using Lanes = SimdLanes<Isa>;
  using Floats = typename Isa::Floats;
  static constexpr int kTogether = 6;  // pixels that share each load of a filter

  static AMPENGINE_INLINE int at_most(int value, int most) { return value < most ? value : most; }
};

}  // namespace ampengine::kernels::cpu
