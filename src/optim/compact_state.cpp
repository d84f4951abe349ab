#include "optim/compact_state.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "kernels/storage/compact_codes.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

using kernels::kGroupSize;

static_assert(kSliceElements % kGroupSize == 0);

/// A vector as fp32 rows of one group each, the last filled with zeros.
at::Tensor in_groups(const at::Tensor& vector) {
  const std::int64_t missing =
      CompactMoments::groups_in(vector.numel()) * kGroupSize - vector.numel();
  return at::constant_pad_nd(vector.to(at::kFloat), {0, missing}).view({-1, kGroupSize});
}

void copy_from_groups(const at::Tensor& vector, const at::Tensor& groups) {
  vector.copy_(groups.flatten().narrow(0, 0, vector.numel()));
}

at::Tensor cut_to_bf16(const at::Tensor& values, std::uint32_t carry) {
  return (values.view(at::kInt) + std::int64_t{carry}).bitwise_and_(~0xffff).view(at::kFloat);
}

at::Tensor scale_above(const at::Tensor& peaks) {
  return cut_to_bf16(peaks.clamp_min(kernels::kLeastScale), 0xffff);
}

at::Tensor bounded(const at::Tensor& moments) {
  constexpr double kMost = kernels::kLargestMoment;
  return moments.nan_to_num(kMost).clamp_(-kMost, kMost);
}

/// `to` and the tensors are vectors. The scales of the roots first decay by `root_decay`.
void encode(const CompactMoments& to, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
            const at::Tensor& dither, double root_decay, std::uint32_t scale_dither) {
  const at::Tensor first = in_groups(bounded(exp_avg));
  const at::Tensor root = in_groups(bounded(exp_avg_sq.sqrt()));
  const at::Tensor first_scale = scale_above(first.abs().amax(1));
  const at::Tensor peak = root.amax(1);
  const at::Tensor decayed = to.scales.select(1, 1).to(at::kFloat) * root_decay;
  const at::Tensor root_scale = decayed.where((peak <= decayed) & (decayed >= kernels::kLeastScale),
                                              scale_above(peak * kernels::kRootHeadroom));
  to.scales.copy_(at::stack({first_scale, cut_to_bf16(root_scale, scale_dither)}, 1));

  const auto round_into = [](const at::Tensor& codes, const at::Tensor& exact,
                             const at::Tensor& carry) {
    const at::Tensor fixed = (exact.flatten().narrow(0, 0, codes.numel()) * 0x1p16).to(at::kLong);
    codes.copy_(fixed.add_(carry).bitwise_right_shift_(16));
  };
  round_into(to.first_codes,
             first / (first.abs() + first_scale.unsqueeze(1)) * kernels::kFirstCodeSpan,
             dither.bitwise_and(0xffff));
  round_into(
      to.root_codes,
      (root / root_scale.unsqueeze(1) * kernels::kRootCodeSpan).clamp_(1, kernels::kRootCodeSpan),
      dither.bitwise_right_shift(16));
}

CompactMoments part_of(const CompactMoments& whole, const Slice& slice) {
  const std::int64_t first = slice.first / kGroupSize;
  return {.first_codes = slice(whole.first_codes),
          .root_codes = slice(whole.root_codes),
          .scales = whole.scales.slice(0, first, first + kSliceElements / kGroupSize)};
}

/// One unit of a remainder is this many fp32 ulps.
constexpr int kRemainderUnit = 256;

at::Tensor fp32_bits(const at::Tensor& values) { return values.to(at::kFloat).view(at::kInt); }

}  // namespace

std::int64_t CompactMoments::groups_in(std::int64_t size) {
  return (size + kGroupSize - 1) / kGroupSize;
}

CompactMoments CompactMoments::zeros_for(const at::Tensor& weight) {
  return {
      .first_codes = at::zeros_like(weight, at::kChar),
      .root_codes = at::zeros_like(weight, at::kByte),
      .scales = at::zeros({groups_in(weight.numel()), 2}, weight.options().dtype(at::kBFloat16))};
}

CompactMoments CompactMoments::nearest(const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq) {
  CompactMoments result = zeros_for(exp_avg);
  const at::Tensor halves =
      at::full({}, std::int64_t{0x80008000}, exp_avg.options().dtype(at::kLong));
  for_each_slice(exp_avg.numel(), [&](const Slice& slice) {
    encode(part_of(result, slice), slice(exp_avg), slice(exp_avg_sq), halves, 0, 0);
  });
  return result;
}

std::pair<at::Tensor, at::Tensor> CompactMoments::expanded() const {
  const at::Tensor exp_avg = at::empty_like(first_codes, at::kFloat);
  const at::Tensor exp_avg_sq = at::empty_like(first_codes, at::kFloat);
  for_each_slice(exp_avg.numel(), [&](const Slice& slice) {
    const CompactMoments part = part_of(*this, slice);
    const auto scale = [&](std::int64_t which) {
      return part.scales.narrow(1, which, 1).to(at::kFloat);
    };
    const at::Tensor first = in_groups(part.first_codes);
    copy_from_groups(slice(exp_avg), first * scale(0) / (kernels::kFirstCodeSpan - first.abs()));
    copy_from_groups(slice(exp_avg_sq),
                     (in_groups(part.root_codes) * (scale(1) / kernels::kRootCodeSpan)).square_());
  });
  return {exp_avg, exp_avg_sq};
}

void CompactMoments::store(const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq, double beta2,
                           std::int64_t step, std::int64_t first_element) const {
  const at::Tensor dither = dither_like(first_codes, step, first_element);
  for_each_slice(exp_avg.numel(), [&](const Slice& slice) {
    encode(part_of(*this, slice), slice(exp_avg), slice(exp_avg_sq), slice(dither),
           std::sqrt(beta2), kernels::scale_dither(step));
  });
}

at::Tensor dither_like(const at::Tensor& model, std::int64_t step, std::int64_t first_element) {
  const std::int64_t groups = CompactMoments::groups_in(model.numel());
  const at::Tensor keys = at::empty({groups, 1}, at::kLong);
  auto* each = keys.mutable_data_ptr<std::int64_t>();
  for (std::int64_t group = 0; group < groups; ++group)
    each[group] = kernels::murmur_mix(
        kernels::dither_key(step) + static_cast<std::uint32_t>(first_element / kGroupSize + group));
  const at::Tensor strides = at::arange(kGroupSize, model.options().dtype(at::kLong))
                                 .remainder_(std::int64_t{kernels::kDitherPeriod}) *
                             std::int64_t{kernels::kGoldenStride};
  at::Tensor words = at::empty_like(model, at::kLong);
  copy_from_groups(in_memory_order(words),
                   (keys.to(model.device()) + strides).bitwise_and_(std::int64_t{0xffffffff}));
  return words;
}

at::Tensor join_remainder(const at::Tensor& weight, const at::Tensor& remainder) {
  const at::Tensor codes = laid_out_like(weight, remainder, at::kChar);
  at::Tensor values = at::empty_like(weight, at::kFloat);
  for_each_slice(weight.numel(), [&](const Slice& slice) {
    const at::Tensor rounded = slice(weight).to(at::kFloat);
    // -128 is a tie, which rounding to even could give to the neighbour.
    const at::Tensor offset =
        slice(codes).to(at::kInt).mul_(kRemainderUnit).clamp_min_(1 - 128 * kRemainderUnit);
    offset.mul_(rounded.isfinite().logical_and_(rounded != 0));
    slice(values).copy_(offset.add_(fp32_bits(rounded)).view(at::kFloat));
  });
  return values;
}

at::Tensor remainder_of(const at::Tensor& values) {
  at::Tensor remainder = at::empty_like(values, at::kChar);
  for_each_slice(values.numel(), [&](const Slice& slice) {
    const at::Tensor exact = slice(values).to(at::kFloat).nan_to_num(0, 0, 0);
    const at::Tensor offset = fp32_bits(exact) - fp32_bits(exact.to(at::kBFloat16));
    slice(remainder).copy_(offset.add_(kRemainderUnit / 2).bitwise_right_shift_(8).clamp_max_(127));
  });
  return remainder;
}

void split_with_dither(const at::Tensor& values, const at::Tensor& dither, const at::Tensor& weight,
                       const at::Tensor& remainder) {
  const at::Tensor bits =
      fp32_bits(values.masked_fill(values.isnan(), NAN)) + dither.bitwise_and(0xff).to(at::kInt);
  const at::Tensor rounded = (bits + 0x8000).bitwise_and_(~0xffff);
  weight.copy_(rounded.view(at::kFloat));
  remainder.copy_((bits - rounded).bitwise_right_shift_(8));
}

}  // namespace ampengine::detail
