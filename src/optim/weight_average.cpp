#include "optim/weight_average.h"

#include <ATen/ops/where.h>

#include <cstddef>

#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

at::Tensor values_to_average(const at::Tensor& parameter, Masters* masters) {
  const at::Tensor exact =
      masters != nullptr ? masters->exact_values(parameter) : parameter.tensor_data();
  return exact.to(wide_type(exact));
}

}  // namespace

at::Tensor WeightAverage::of(const at::Tensor& parameter) const {
  const auto found = entries_.find(parameter.unsafeGetTensorImpl());
  const bool fits = found != entries_.end() && found->second.values.sizes() == parameter.sizes();
  return fits ? found->second.values : at::Tensor();
}

void WeightAverage::set(const at::Tensor& parameter, const at::Tensor& values) {
  if (values.defined()) {
    entries_[parameter.unsafeGetTensorImpl()] = {.parameter = parameter, .values = values};
  } else {
    entries_.erase(parameter.unsafeGetTensorImpl());
  }
}

void WeightAverage::start(const std::vector<at::Tensor>& parameters, Masters* masters) {
  for (const at::Tensor& parameter : parameters) {
    if ((parameter.requires_grad() || parameter.grad().defined()) && !of(parameter).defined()) {
      require<std::logic_error>(
          !is_capturing(parameter.device()),
          "step: a parameter's average is not there yet; run a step before capturing a CUDA graph");
      set(parameter, values_to_average(parameter, masters).clone());
    }
  }
}

void WeightAverage::add_to(StepTensors& tensors, const std::vector<at::Tensor>& parameters) {
  for (ParamTensors& param : tensors.params) {
    at::Tensor& values = entries_.at(parameters[param.parameter].unsafeGetTensorImpl()).values;
    param.average = values =
        laid_out_like(param.weight, values, moment_type(param.weight.scalar_type()));
    param.average_share = 1 - decay;
  }
}

void WeightAverage::move_others(const std::vector<at::Tensor>& parameters, const StepTensors& done,
                                Masters* masters, const DeviceDecision& decision) {
  if (done.params.size() == parameters.size()) return;
  std::vector<bool> moved(parameters.size());
  for (const ParamTensors& param : done.params) moved[param.parameter] = true;
  const at::Tensor skipped = decision.bytes()[offsetof(kernels::StepDecision, found_inf)];
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (moved[i] || !of(parameters[i]).defined()) continue;
    const at::Tensor now = values_to_average(parameters[i], masters);
    const at::Tensor values = of(parameters[i]).to(now.options());
    if (!skipped.is_cpu()) {
      values.copy_(
          at::where(skipped.to(values.device()).ne(0), values, values.lerp(now, 1 - decay)));
    } else if (skipped.item<std::uint8_t>() == 0) {
      values.lerp_(now, 1 - decay);
    }
    set(parameters[i], values);
  }
}

}  // namespace ampengine::detail
