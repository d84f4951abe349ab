// What a `Step` keeps from one update to the next: reading, saving and loading it.
#include "optim/optimizer_state.h"
#include "optim/schedule.h"
#include "step/step.h"

namespace ampengine::detail {
namespace {

std::string master_name(std::size_t index) { return joined("master.", index); }
std::string remainder_name(std::size_t index) { return joined("remainder.", index); }

void schedule_fields(const auto& visit, kernels::ScheduleOptions& schedule,
                     std::int64_t& position) {
  visit("schedule.cosine", schedule.cosine);
  visit("schedule.warmup_steps", schedule.warmup_steps);
  visit("schedule.total_steps", schedule.total_steps);
  visit("schedule.floor", schedule.floor);
  visit("schedule.position", position);
}

}  // namespace

std::vector<kernels::OverflowCount> Step::overflows() const {
  std::vector<kernels::OverflowCount> sum(parameters().size());
  unscale_table_.add_overflows(sum);
  table_.add_overflows(sum);
  return sum;
}

void Step::forget_overflows() {
  unscale_table_.forget_overflows();
  table_.forget_overflows();
}

void Step::set_schedule(const kernels::ScheduleOptions& schedule,
                        std::optional<std::int64_t> position) {
  schedule_.write(schedule);
  if (position || !has_schedule_) schedule_position_.write(position.value_or(0));
  has_schedule_ = true;
}

double Step::schedule_factor() const {
  return has_schedule_ ? kernels::schedule_factor(schedule_.read(), schedule_position_.read()) : 1;
}

StateDict Step::state(double scale, Copy copy, const char* call) {
  require<std::logic_error>(phase_ == Phase::kIdle || window_.batches() == 0, call,
                            ": called between backward() or unscale_() and step() in an "
                            "accumulation window; save after step()");
  list_once(*optimizer_, call);
  StateDict state = optimizer_state(*optimizer_, copy);
  window_.save(scale, copy, state);
  if (has_schedule_) {
    kernels::ScheduleOptions schedule = schedule_.read();
    std::int64_t position = schedule_position_.read();
    schedule_fields(
        [&](const char* name, auto value) { state.scalars[name] = static_cast<double>(value); },
        schedule, position);
  }
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  for (std::size_t i = 0; masters_ && i < parameters.size(); ++i) {
    if (const at::Tensor codes = masters_->present_remainder(parameters[i]); codes.defined()) {
      state.tensors[remainder_name(i)] = saved_form(codes, copy);
    } else if (const at::Tensor master = masters_->to_save(parameters[i]); master.defined()) {
      state.tensors[master_name(i)] = saved_form(master, copy);
    }
  }
  return state;
}

Commit Step::prepare_load(double scale, StateReader& from) {
  list_once(*optimizer_, from.call());
  const bool scheduled = from.has_prefix("schedule.");
  kernels::ScheduleOptions schedule;
  std::int64_t position = 0;
  if (scheduled) {
    schedule_fields([&](const char* name, auto& value) { from.read(name, value); }, schedule,
                    position);
    checked_schedule({.floor = schedule.floor}, from.call());
  }
  const Window::Saved window = window_.read(scale, from);
  std::vector<std::pair<at::Tensor, at::Tensor>> masters;
  std::vector<std::pair<at::Tensor, at::Tensor>> remainders;
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i];
    if (from.has_tensor(master_name(i))) {
      masters.emplace_back(parameter, from.tensor_for(master_name(i), parameter));
    } else if (from.has_tensor(remainder_name(i))) {
      remainders.emplace_back(parameter,
                              from.exactly(remainder_name(i), at::kChar, parameter.sizes()));
    }
  }
  const Commit load_optimizer = prepare_optimizer_load(*optimizer_, from, masters_.has_value());

  return [=, this] {
    load_optimizer();  // the last step that can fail
    if (scheduled) set_schedule(schedule, position);
    if (window_.started() || window.batches > 0) gradient_scale_.after_clearing();
    window_.restore(window);
    divisor_.reset();
    phase_ = Phase::kIdle;
    if (!masters_) return;
    masters_->settle(*optimizer_);
    for (const auto& [parameter, master] : masters) masters_->assign(parameter, master);
    for (const auto& [parameter, codes] : remainders) masters_->assign_remainder(parameter, codes);
  };
}

void Step::after_load(LossScale& scale) {
  if (window_.open()) gradient_scale_.after_backward(all_parameters(*optimizer_), scale);
}

}  // namespace ampengine::detail
