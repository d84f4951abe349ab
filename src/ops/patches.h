// The two products of a convolution's patches. They are matmuls that read the patches as they pack
// them, but for a depthwise convolution, which has a kernel of its own.
#pragma once

#include "ops/volume.h"

namespace ampengine::detail {

/// A window of a 16-bit image for each output pixel. All lie inside its memory.
struct Patches {
  Volume corners;  ///< The first pixel of each window, with the channels of all groups.
  std::array<Volume::Axis, 3> taps;  ///< From there to the window's other pixels.
  std::int64_t groups;
};

/// out = patches filters^T + bias. `filters` is one group's, (outputs, taps, inputs) in the image's
/// type, and the next group's are `group_stride` further on. `bias` is fp32, or undefined.
void correlate(const Patches& patches, const Volume& filters, std::int64_t group_stride,
               const at::Tensor& bias, const Volume& out);

/// out = grad^T patches: the gradient of all groups' filters. `grad` has the image's type.
void filter_gradient(const Patches& patches, const Volume& grad, const Volume& out);

/// Fills `out` through a volume with channels last: itself, or one that is then copied to it.
void with_channels_last(const Volume& out, const auto& fill) {
  if (out.is_channels_last()) return fill(out);
  const Volume dense =
      Volume::empty(out.batch.size, out.sizes(), out.channels.size, out.memory.scalar_type());
  fill(dense);
  dense.copy_to(out);
}

/// Whether these would be depthwise, and so need an image with channels last even for one tap.
inline bool is_depthwise(std::int64_t groups, std::int64_t inputs, std::int64_t outputs) {
  return groups > 1 && inputs == groups && outputs == groups;
}

}  // namespace ampengine::detail
