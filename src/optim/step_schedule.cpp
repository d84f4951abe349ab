#include "optim/step_schedule.h"

#include <ATen/ops/from_blob.h>

#include "optim/schedule.h"

namespace ampengine::detail {
namespace {

constexpr const char* kFactors = "schedule.factors";

void schedule_fields(const auto& visit, kernels::ScheduleOptions& schedule,
                     std::int64_t& position) {
  visit("schedule.cosine", schedule.cosine);
  visit("schedule.warmup_steps", schedule.warmup_steps);
  visit("schedule.total_steps", schedule.total_steps);
  visit("schedule.floor", schedule.floor);
  visit("schedule.position", position);
}

}  // namespace

at::Tensor StepSchedule::factors() const {
  if (!on_host_ || on_host_->factors == nullptr) return {};
  return at::from_blob(const_cast<double*>(on_host_->factors), {on_host_->total_steps},
                       at::kDouble);
}

void StepSchedule::upload() {
  kernels::ScheduleOptions options = on_host_.value_or(kernels::ScheduleOptions());
  const at::Tensor table =
      options.factors != nullptr ? factors().to(options_.device()) : at::Tensor();
  if (table.defined()) options.factors = table.const_data_ptr<double>();
  options_.write(options);
  factors_on_device_ = table;
}

void StepSchedule::set(const Schedule& schedule, std::optional<std::int64_t> position) {
  const kernels::ScheduleOptions options = checked_schedule(schedule, "set_schedule");
  if (position || !is_set()) position_.write(position.value_or(0));
  on_host_ = options;
  factors_ = schedule.factors;
  upload();
}

double StepSchedule::factor() const {
  return on_host_ ? kernels::schedule_factor(*on_host_, position_.read()) : 1;
}

void StepSchedule::add_to(kernels::DecisionInputs& inputs, c10::Device device) {
  inputs.schedule = options_.on(device);
  inputs.position = position_.on(device);
  if (factors_on_device_.defined() && factors_on_device_.device() != device) upload();
}

void StepSchedule::save(Copy copy, StateDict& to) const {
  if (!on_host_) return;
  kernels::ScheduleOptions schedule = *on_host_;
  std::int64_t position = position_.read();
  schedule_fields(
      [&](const char* name, auto value) { to.scalars[name] = static_cast<double>(value); },
      schedule, position);
  if (schedule.factors != nullptr) to.tensors[kFactors] = saved_form(factors(), copy);
}

Commit StepSchedule::prepare_load(StateReader& from) {
  if (!from.has_prefix("schedule.")) return [] {};
  kernels::ScheduleOptions saved;
  std::int64_t position = 0;
  schedule_fields([&](const char* name, auto& value) { from.read(name, value); }, saved, position);
  Schedule schedule{.decay = saved.cosine ? Decay::kCosine : Decay::kLinear,
                    .warmup_steps = saved.warmup_steps,
                    .total_steps = saved.total_steps,
                    .floor = saved.floor};
  checked_schedule(schedule, from.call());
  if (from.has_tensor(kFactors)) {
    const at::Tensor table =
        from.exactly(kFactors, at::kDouble, {saved.total_steps}).cpu().contiguous();
    const auto* first = table.const_data_ptr<double>();
    schedule = schedule_of({first, first + table.numel()}, from.call());
  }
  return [=, this] { set(schedule, position); };
}

}  // namespace ampengine::detail
