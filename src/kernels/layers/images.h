// The arguments of the kernels in simd_depthwise.h, simd_pooling.h and simd_channels.h.
#pragma once

#include <cstdint>

#include "kernels/number_formats.h"

namespace ampengine::kernels::cpu {

/// The windows of a few output pixels. Tap t of pixel p is `image[pixels[p] + taps[t] + channel]`.
struct Windows {
  void* image;
  Dtype dtype;
  std::int64_t channels;
  const std::int64_t* pixels;
  int pixel_count;
  const std::int64_t* taps;
  int tap_count;
};

/// One dimension of a pooling without dilation. Every window holds some of the input.
struct PoolAxis {
  int inputs;
  int outputs;
  int window;
  int stride;
  int padding;
};

/// One dense plane of an image, and that of the result.
struct PoolPlane {
  Dtype dtype;
  PoolAxis rows;
  PoolAxis columns;
  void* x;
  void* y;
  std::int64_t* indices;  ///< Where in `x` each result lies.
};

/// Part of an input, and of the output's gradient if there is one. Element (row, channel, i) is at
/// `row * row_stride + channel * length + i`, so with channels last `length` is 1.
struct ChannelBlock {
  Dtype dtype;
  void* x;
  void* grad;
  std::int64_t rows;
  std::int64_t row_stride;
  std::int64_t channels;
  std::int64_t length;
  const float* centres;  ///< One for each channel. Both passes work on d = x - centre.
};

/// out = d `of_input` + grad `of_grad` + `offset`, each of which has one value for each channel.
struct ChannelFactors {
  const float* of_input;
  const float* of_grad;
  const float* offset;
};

}  // namespace ampengine::kernels::cpu
