#include "optim/remainders.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

/// A remainder counts in units of this many steps of fp32.
constexpr int kRemainderUnit = 256;

at::Tensor fp32_bits(const at::Tensor& values) { return values.to(at::kFloat).view(at::kInt); }

}  // namespace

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
