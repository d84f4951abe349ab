#include "ampengine/optim/clip.h"

#include <c10/core/GradMode.h>

#include <cmath>

#include "ampengine/distributed/collectives.h"
#include "base/require.h"
#include "distributed/placement.h"
#include "hooks/thread_modes.h"
#include "optim/aten_update.h"
#include "optim/param_groups.h"
#include "optim/param_table.h"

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

double joint_norm(const detail::StepTensors& tensors, double p) {
  return norm_of_norms(c10::fmap(tensors.params,
                                 [&](const detail::ParamTensors& param) {
                                   return detail::norm_of(param.grad, p) *
                                          std::pow(param.norm_share, 1 / p);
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
  detail::refuse_tracing(kCall);
  const c10::NoGradGuard no_grad;
  const std::vector<at::Tensor> unique = detail::unique_tensors(parameters, kCall);
  for (const at::Tensor& parameter : unique) {
    detail::require(norm_type == 2 || !parameter.is_complex(), kCall, ": norm_type is ", norm_type,
                    ", but complex gradients support only 2");
  }
  detail::StepTensors tensors = detail::gather_gradients(unique, detail::Access::kWrite, kCall);
  const bool across_ranks = distributed::is_spread(unique);
  if (tensors.params.empty()) return across_ranks ? norm_across_ranks(0, norm_type) : 0;
  if (across_ranks) tensors.share_among_ranks(unique);

  detail::ParamTable table;
  double total = HUGE_VAL;
  if (norm_type == 2 && table.scan_and_decide(tensors, {}))
    total = table.read_decision()->get<kernels::StepDecision>().grad_norm;
  // The scan's sum of squares can overflow for finite fp64 gradients.
  if (std::isinf(total)) total = joint_norm(tensors, norm_type);
  if (across_ranks) total = norm_across_ranks(total, norm_type);

  const double factor = kernels::clip_factor(total, max_norm);
  if (std::isfinite(total) && factor < 1) {
    table.load(tensors, factor);
    table.multiply(tensors);
  }
  return total;
}

}  // namespace ampengine
