#include <ATen/TensorOperators.h>

#include <cmath>

#include "kernels/rules/adam.h"
#include "optim/compact_moments.h"
#include "optim/device_batch.h"
#include "optim/fused_state.h"
#include "optim/muon.h"
#include "optim/norm.h"
#include "optim/remainders.h"

namespace ampengine::detail {
namespace {

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(moment_type(tensor.scalar_type()));
}

at::Tensor multiplied(const at::Tensor& grad, double multiplier) {
  return kernels::Multiplier<double>(multiplier)(widened(grad));
}

at::Tensor exact_weight(const Entry& entry) {
  if (entry.remainder.defined()) return join_remainder(entry.weight, entry.remainder);
  at::Tensor w = widened(entry.weight);
  if (!entry.master.defined()) return w;
  return entry.master.where(entry.master.to(entry.weight.scalar_type()) == entry.weight, w);
}

void store_weight(const Entry& entry, const at::Tensor& w, std::int64_t step) {
  if (entry.remainder.defined())
    return split_with_dither(w, dither_like(entry.weight, step), entry.weight, entry.remainder);
  entry.weight.copy_(w);
  if (entry.master.defined()) entry.master.copy_(w);
}

/// Updates the moments, and returns Adam's direction without the decay.
at::Tensor adam_direction(const Entry& entry, const kernels::Hyper& hyper, const at::Tensor& g,
                          std::int64_t step) {
  const bool compact = entry.method == kernels::Method::kCompactAdam;
  const CompactMoments codes{
      .first_codes = entry.exp_avg, .root_codes = entry.exp_avg_sq, .scales = entry.scales};
  const auto [m, v] = compact ? codes.expanded() : std::pair(entry.exp_avg, entry.exp_avg_sq);
  m.mul_(hyper.beta1).add_(g, hyper.grad_averaging ? 1 - hyper.beta1 : 1);
  v.mul_(hyper.beta2).addcmul_(g, g, 1 - hyper.beta2);
  if (compact) codes.store(m, v, hyper.beta2, step);
  const auto t = static_cast<double>(step);
  const double c1 = hyper.bias_correction ? 1 - std::pow(hyper.beta1, t) : 1;
  const double c2 = hyper.bias_correction ? 1 - std::pow(hyper.beta2, t) : 1;
  return (m / c1) / (v.sqrt() / std::sqrt(c2) + hyper.eps);
}

at::Tensor muon_direction(const Entry& entry, const kernels::Hyper& hyper, const at::Tensor& g) {
  entry.exp_avg.lerp_(g, 1 - hyper.momentum);
  entry.direction.copy_(hyper.nesterov ? g.lerp(entry.exp_avg, hyper.momentum) : entry.exp_avg);
  orthogonalise({&entry});
  return entry.direction.to(g.scalar_type()) * muon_lr_scale(entry);
}

void update_entry(const Entry& entry, const kernels::Hyper& hyper, Algorithm algorithm,
                  const kernels::Verdict& verdict) {
  const auto step = entry.step.add_(1).item<std::int64_t>();
  const bool muon = entry.method == kernels::Method::kMuon;
  const bool decays = hyper.weight_decay != 0;
  const bool decoupled = muon || hyper.adamw_mode;
  const at::Tensor w = exact_weight(entry);

  at::Tensor g = multiplied(entry.grad, verdict.multiplier);
  if (decays && !decoupled) g = g + hyper.weight_decay * w;
  at::Tensor u = muon ? muon_direction(entry, hyper, g) : adam_direction(entry, hyper, g, step);
  if (decays && decoupled) u = u + hyper.weight_decay * w;

  double trust = 1;
  if (algorithm == Algorithm::kLamb && (decays || hyper.use_nvlamb)) {
    const double weight_norm = norm_of(w, 2);
    const double direction_norm = norm_of(u, 2);
    if (weight_norm != 0 && direction_norm != 0) trust = weight_norm / direction_norm;
  }
  store_weight(entry, w - hyper.lr * verdict.lr_factor * trust * u, step);
}

class AtenBatch final : public DeviceBatch {
 public:
  void load(const std::vector<const Entry*>& entries,
            const std::vector<kernels::Hyper>& groups) override {
    entries_ = entries;
    groups_ = groups;
  }

  const at::Tensor& scan() override {
    partials_.clear();
    kernels::Partial total;
    for (const Entry* entry : entries_) {
      const double norm = norm_of(entry->grad, 2);
      const bool widens = entry->master.defined() || entry->remainder.defined();
      const auto dtype = widens ? kernels::Dtype::kF32 : dtype_of(entry->grad);
      const kernels::Partial partial{
          .squares = norm * norm * entry->norm_share,
          .peak = norm_of(entry->grad, HUGE_VAL) / kernels::largest(dtype)};
      partials_.emplace_back(entry->parameter, partial);
      total = kernels::merge(total, partial);
    }
    total_.write(total);
    return total_.bytes();
  }

  void multiply(DeviceVerdict& verdict) override {
    const double multiplier = verdict.read().multiplier;
    for (const Entry* entry : entries_) entry->grad.copy_(multiplied(entry->grad, multiplier));
  }

  void update(Algorithm algorithm, DeviceVerdict& device_verdict) override {
    const kernels::Verdict verdict = device_verdict.read();
    if (verdict.skip) return;
    for (const Entry* entry : entries_) {
      update_entry(*entry, groups_.at(static_cast<std::size_t>(entry->group)), algorithm, verdict);
    }
  }

  void assign_blame(DeviceVerdict& device_verdict) override {
    const kernels::Verdict verdict = device_verdict.read();
    for (const auto& [parameter, partial] : partials_) {
      if (verdict.skip_number == 0 || !kernels::overflows(partial, verdict.inv_scale)) continue;
      blame_.resize(std::max(blame_.size(), parameter + 1));
      blame_[parameter] = {.skips = blame_[parameter].skips + 1, .last_skip = verdict.skip_number};
    }
  }
  void forget_blame() override { blame_.clear(); }
  [[nodiscard]] std::vector<kernels::Blame> blame() const override { return blame_; }

 private:
  std::vector<kernels::Blame> blame_;
  std::vector<const Entry*> entries_;
  std::vector<kernels::Hyper> groups_;
  std::vector<std::pair<std::size_t, kernels::Partial>> partials_;
  DeviceValue<kernels::Partial> total_;
};

}  // namespace

std::unique_ptr<DeviceBatch> make_aten_batch() { return std::make_unique<AtenBatch>(); }

}  // namespace ampengine::detail
