#include "ops/patches.h"

#include <ATen/ops/zeros.h>

#include "kernels/gemm/blocking.h"
#include "ops/kernel_op.h"
#include "runtime/gemm.h"

namespace ampengine::detail {
namespace {

using kernels::cpu::Axes;
using kernels::cpu::Axis;
using kernels::cpu::GemmProblem;
using kernels::cpu::Matrix;
using kernels::cpu::NestedSource;

/// One group's share of an axis of channels, and the distance to the next group's.
struct GroupChannels {
  GroupChannels(const Axis& all, std::int64_t groups)
      : own{all.size / groups, all.stride}, group_stride(own.size * own.stride) {}
  Axis own;
  std::int64_t group_stride;
};

GemmProblem product_of(const NestedSource& a, const NestedSource& b, const GemmShape& shape,
                       std::int64_t batches, kernels::Dtype dtype) {
  return {.m = shape.m,
          .n = shape.n,
          .batches = batches,
          .terms = {kernels::cpu::Term{.a = {.source = &a}, .b = {.source = &b}, .k = shape.k}},
          .dtype = dtype};
}

/// Calls `body(windows, first pixel)` for the pixels from `begin` up to `end`, a few at a time.
void over_windows(const Patches& patches, std::int64_t begin, std::int64_t end, const auto& body) {
  constexpr int kPixels = 48;
  const Axes taps{patches.taps[0], patches.taps[1], patches.taps[2]};
  std::vector<std::int64_t> tap_offsets(static_cast<std::size_t>(taps.size()));
  taps.offsets(0, static_cast<int>(taps.size()), tap_offsets.data());
  const Axes pixels = patches.corners.pixels();
  std::array<std::int64_t, kPixels> offsets{};
  for (std::int64_t first = begin; first < end; first += kPixels) {
    const auto count = static_cast<int>(std::min<std::int64_t>(kPixels, end - first));
    pixels.offsets(first, count, offsets.data());
    body(kernels::cpu::Windows{patches.corners.data, patches.corners.dtype(), patches.groups,
                               offsets.data(), count, tap_offsets.data(),
                               static_cast<int>(taps.size())},
         first);
  }
}

void correlate_depthwise(const Patches& patches, Volume filters, std::int64_t group_stride,
                         const at::Tensor& bias, const Volume& out) {
  const std::int64_t channels = patches.groups;
  filters.channels = {channels, group_stride};
  const Volume wide = filters.channels_last(at::kFloat);
  const at::Tensor start = bias.defined() ? bias : at::zeros({channels}, at::kFloat);
  const auto run = [&](const kernels::cpu::Windows& windows, std::int64_t first) {
    cpu_instruction_set().depthwise(windows, reinterpret_cast<const float*>(wide.data),
                                    start.const_data_ptr<float>(), out.data + 2 * first * channels);
  };
  kernels::cpu::share_out(
      libtorch_threads(), out.pixels().size(),
      kernels::cpu::divide_up(kernels::kChunkSize, channels),
      [&](std::int64_t begin, std::int64_t end) { over_windows(patches, begin, end, run); });
}

void depthwise_filter_gradient(const Patches& patches, const Volume& given, const Volume& out) {
  const Volume grad = given.channels_last(given.memory.scalar_type());
  const std::int64_t channels = patches.groups;
  const std::int64_t pixels = grad.pixels().size();
  const std::int64_t width = out.pixels_of_one().size() * channels;
  constexpr std::int64_t kFewestPixels = 256;
  const std::int64_t step = std::max(kFewestPixels, rows_in_partial_sum(pixels, channels));
  const at::Tensor parts = at::zeros({kernels::cpu::divide_up(pixels, step), width}, at::kFloat);
  const auto sum_parts = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t part = begin; part < end; ++part) {
      over_windows(patches, part * step, std::min(pixels, (part + 1) * step),
                   [&](const kernels::cpu::Windows& windows, std::int64_t first) {
                     cpu_instruction_set().depthwise_filter_gradient(
                         windows, grad.data + 2 * first * channels,
                         address_of<float>(parts) + part * width);
                   });
    }
  };
  kernels::cpu::share_out(libtorch_threads(), parts.size(0), 1, sum_parts);
  const Triple taps = out.sizes();
  const at::Tensor exact = sum_of_rows(parts);
  const at::Tensor rounded = as_product_gradient(exact, given.memory.scalar_type());
  const at::Tensor sums = rounded.is_same(exact) ? exact : exact.where(rounded.isfinite(), rounded);
  Volume::of(sums.view({taps[0], taps[1], taps[2], channels, 1}).permute({3, 4, 0, 1, 2}))
      .copy_to(out);
}

}  // namespace

void correlate(const Patches& patches, const Volume& filters, std::int64_t group_stride,
               const at::Tensor& bias, const Volume& out) {
  const Volume& image = patches.corners;
  if (is_depthwise(patches.groups, image.channels.size, out.channels.size)) {
    return with_channels_last(out, [&](const Volume& dense) {
      correlate_depthwise(patches, filters, group_stride, bias, dense);
    });
  }
  const GroupChannels inputs(image.channels, patches.groups);
  const Axes window{patches.taps[0], patches.taps[1], patches.taps[2], inputs.own};
  const Axes filter{filters.space[0], filters.space[1], filters.space[2], filters.channels};
  const std::int64_t outputs = filters.batch.size;
  // `batches` are images or groups, and `strides` those of the patches and the filters among them.
  const auto multiply = [&](const Axes& pixels, std::int64_t batches,
                            std::array<std::int64_t, 2> strides, const Matrix& to) {
    const NestedSource a(image.data, image.dtype(), pixels, window, strides[0]);
    const NestedSource b(filters.data, image.dtype(), {filters.batch}, filter, strides[1]);
    GemmProblem problem =
        product_of(a, b, {pixels.size(), outputs, window.size()}, batches, image.dtype());
    problem.epilogue = {
        .out = to,
        .addend = {address_of(bias), kernels::Dtype::kF32, 0, 1, patches.groups > 1 ? outputs : 0}};
    gemm(problem);
  };

  // With a product for each image, the result needs no transposing, but the filters are packed for
  // each, and a small image fills few register tiles.
  const Axes plane = out.pixels_of_one();
  const std::int64_t least_pixels = window.size() == inputs.own.size ? 64 : 512;
  if (patches.groups == 1 && !out.is_channels_last() && plane.innermost().stride == 1 &&
      plane.innermost().size == plane.size() && plane.size() >= least_pixels) {
    return multiply(image.pixels_of_one(), image.batch.size, {image.batch.stride, 0},
                    {out.data, out.dtype(), 1, out.channels.stride, out.batch.stride});
  }
  with_channels_last(out, [&](const Volume& dense) {
    multiply(image.pixels(), patches.groups, {inputs.group_stride, group_stride},
             {dense.data, dense.dtype(), dense.channels.size, 1, outputs});
  });
}

void filter_gradient(const Patches& patches, const Volume& grad, const Volume& out) {
  const Volume& image = patches.corners;
  if (is_depthwise(patches.groups, image.channels.size, grad.channels.size))
    return depthwise_filter_gradient(patches, grad, out);
  const GroupChannels inputs(image.channels, patches.groups);
  const GroupChannels outputs(grad.channels, patches.groups);
  const Axes window{patches.taps[0], patches.taps[1], patches.taps[2], inputs.own};
  const NestedSource a(grad.data, grad.dtype(), {outputs.own}, grad.pixels(), outputs.group_stride);
  const NestedSource b(image.data, image.dtype(), window, image.pixels(), inputs.group_stride);
  GemmProblem problem = product_of(a, b, {outputs.own.size, window.size(), grad.pixels().size()},
                                   patches.groups, image.dtype());
  with_channels_last(out, [&](const Volume& dense) {
    problem.epilogue = {.out = {dense.data, dense.dtype(), problem.n, 1, problem.m * problem.n},
                        .overflows_as_fp16 = image.dtype() == kernels::Dtype::kF16};
    gemm(problem);
  });
}

}  // namespace ampengine::detail
