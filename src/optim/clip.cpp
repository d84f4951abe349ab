#include "ampengine/optim/clip.h"

#include <c10/core/GradMode.h>

#include <cmath>

#include "ampengine/distributed/collectives.h"
#include "base/require.h"
#include "distributed/placement.h"
#include "optim/batch_set.h"
#include "optim/norm.h"
#include "optim/parameters.h"

namespace ampengine {
namespace {

double norm_of_norms(const std::vector<double>& norms, double p) {
  double peak = 0;
  for (const double norm : norms) {
    if (std::isnan(norm)) return norm;
    peak = std::max(peak, norm);
  }
  if (std::isinf(p) || std::isinf(peak) || peak == 0) return peak;
  double sum = 0;
  for (const double norm : norms) sum += std::pow(norm / peak, p);
  return peak * std::pow(sum, 1 / p);
}

double joint_norm(const detail::Entries& entries, double p) {
  return norm_of_norms(c10::fmap(entries.entries,
                                 [&](const detail::Entry& entry) {
                                   return detail::norm_of(entry.grad, p) *
                                          std::pow(entry.norm_share, 1 / p);
                                 }),
                       p);
}

double norm_across_ranks(double own, double p) {
  const at::Tensor all = all_gather(at::full({}, own, at::kDouble));
  return norm_of_norms({all.const_data_ptr<double>(), all.const_data_ptr<double>() + all.numel()},
                       p);
}

}  // namespace

double clip_grad_norm_fp32(const std::vector<at::Tensor>& parameters, double max_norm,
                           double norm_type) {
  constexpr const char* kCall = "clip_grad_norm_fp32";
  detail::require(max_norm > 0, kCall, ": max_norm is ", max_norm, "; it must be above 0");
  detail::require(norm_type > 0, kCall, ": norm_type is ", norm_type,
                  "; it must be above 0, or infinity");
  const c10::NoGradGuard no_grad;
  const std::vector<at::Tensor> unique = detail::unique_tensors(parameters, kCall);
  for (const at::Tensor& parameter : unique) {
    detail::require(norm_type == 2 || !parameter.is_complex(), kCall, ": norm_type is ", norm_type,
                    ", but complex gradients support only 2");
  }
  detail::Entries entries = detail::gather_gradients(unique, detail::Access::kWrite, kCall);
  const bool across_ranks = distributed::is_spread(unique);
  if (entries.entries.empty()) return across_ranks ? norm_across_ranks(0, norm_type) : 0;
  if (across_ranks) entries.share_among_ranks(unique);

  detail::BatchSet batches;
  batches.load(entries);
  detail::DeviceVerdict verdict;
  double total = HUGE_VAL;
  if (norm_type == 2) {
    batches.decide({.verdict = verdict.on(batches.home())}, batches.home());
    total = verdict.read().norm;
  }
  // The scan's sum of squares can overflow for finite fp64 gradients.
  if (std::isinf(total)) total = joint_norm(entries, norm_type);
  if (across_ranks) total = norm_across_ranks(total, norm_type);

  const double factor = kernels::clip_factor(total, max_norm);
  if (std::isfinite(total) && factor < 1) {
    verdict.write({.multiplier = factor});
    batches.multiply(verdict);
    entries.finish_writing();
  }
  return total;
}

}  // namespace ampengine
