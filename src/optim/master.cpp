#include "optim/master.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "optim/compact_state.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

/// Gives `master` the weight's value wherever it does not round to that.
at::Tensor with_writes(at::Tensor master, const at::Tensor& weight) {
  for_each_slice(weight.numel(), [&](const Slice& slice) {
    const at::Tensor own = slice(master);
    own.copy_(at::where(own.to(weight.scalar_type()).eq(slice(weight)), own, slice(weight)));
  });
  return master;
}

}  // namespace

bool Master::has_remainder(const at::Tensor& weight) const {
  return remainder.defined() && weight.scalar_type() == at::kBFloat16 &&
         remainder.sizes() == weight.sizes();
}

at::Tensor Master::as_fp32(const at::Tensor& weight) {
  const bool fits = values.defined() && values.sizes() == weight.sizes();
  if (has_remainder(weight)) {
    const at::Tensor joined = join_remainder(weight.tensor_data(), remainder);
    values = fits ? values.copy_(joined) : joined;
  } else if (!fits) {
    values = weight.tensor_data();
  }
  remainder.reset();
  return values = laid_out_like(weight, values, at::kFloat);
}

at::Tensor Master::as_remainder(const at::Tensor& weight) {
  if (!has_remainder(weight))
    remainder =
        values.defined() ? remainder_of(current(weight)) : at::zeros_like(weight, at::kChar);
  values.reset();
  return remainder = laid_out_like(weight, remainder, at::kChar);
}

at::Tensor Master::current(const at::Tensor& weight) {
  return with_writes(as_fp32(weight), weight);
}

at::Tensor Master::exact(const at::Tensor& weight, bool may_wait) {
  if (has_remainder(weight)) return join_remainder(weight, remainder);
  if (!values.defined()) return weight;
  const at::Tensor master = as_fp32(weight);
  bool valid = may_wait || weight.is_cpu();
  for_each_slice(weight.numel(), [&](const Slice& slice) {
    valid = valid && slice(master).to(weight.scalar_type()).equal(slice(weight));
  });
  return valid ? master : with_writes(master.clone(), weight);
}

void Master::assign(const at::Tensor& weight, const at::Tensor& exact_values) {
  if (has_remainder(weight)) {
    remainder.copy_(remainder_of(as_plain(exact_values.detach())));
  } else {
    as_fp32(weight).copy_(exact_values.detach());
  }
}

void Master::assign_remainder(const at::Tensor& weight, const at::Tensor& codes) {
  if (weight.scalar_type() != at::kBFloat16) return;
  if (!has_remainder(weight)) remainder = at::empty_like(weight, at::kChar);
  remainder.copy_(codes);
}

}  // namespace ampengine::detail
