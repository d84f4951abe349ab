// What an `OptimizerCore` can say about its gradients.
#include "amp/optimizer_core.h"
#include "diagnostics/precision_advice.h"

namespace ampengine::detail {

void OptimizerCore::watch_precision(std::int64_t interval) {
  require(interval >= 1, "watch_precision: interval is ", interval, "; it must be at least 1");
  precision_ = std::make_unique<PrecisionWatch>(interval);
}

PrecisionReport OptimizerCore::precision_report() const {
  require<std::logic_error>(
      precision_ != nullptr,
      "precision_report: nothing is being sampled; call watch_precision() before training");
  const kernels::LossScaleState scaler = engine().snapshot().state;
  PrecisionReport report{.scale = scaler.scale, .skipped_steps = scaler.skipped_steps};
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  const std::vector<kernels::OverflowCount> blame = engine().blame(*optimizer_);
  std::unordered_map<const void*, std::size_t> places;
  for (std::size_t i = 0; i < parameters.size(); ++i)
    places[parameters[i].unsafeGetTensorImpl()] = i;
  const auto add = [&](const std::string& name, const at::Tensor& parameter) {
    const auto place = places.extract(parameter.unsafeGetTensorImpl());
    if (!place) return;
    GradientPrecision row{.name = name,
                          .skips = place.mapped() < blame.size() ? blame[place.mapped()].skips : 0};
    if (precision_->describe(place.mapped(), report.scale, row) || row.skips > 0)
      report.parameters.push_back(std::move(row));
  };
  if (model_) {
    for (const auto& item : model_->named_parameters()) add(item.key(), item.value());
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) add(joined("parameter ", i), parameters[i]);
  report.advice = advice_for(report, dtype_ == at::kHalf);
  return report;
}

std::vector<std::string> OptimizerCore::last_overflow() const { return engine().last_overflow(); }
std::int64_t OptimizerCore::skipped_steps() const {
  return engine().snapshot().state.skipped_steps;
}

}  // namespace ampengine::detail
