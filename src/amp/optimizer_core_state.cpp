// Saving and loading an `OptimizerCore`.
#include "amp/optimizer_core.h"
#include "optim/schedule_rule.h"

namespace ampengine::detail {
namespace {

constexpr const char* kScalerPrefix = "grad_scaler.";

std::string master_name(std::size_t index) { return joined("master.", index); }
std::string remainder_name(std::size_t index) { return joined("remainder.", index); }

void schedule_fields(const auto& visit, kernels::ScheduleOptions& rule, std::int64_t& position) {
  visit("schedule.cosine", rule.cosine);
  visit("schedule.warmup_steps", rule.warmup_steps);
  visit("schedule.total_steps", rule.total_steps);
  visit("schedule.floor", rule.floor);
  visit("schedule.position", position);
}

}  // namespace

StateDict OptimizerCore::state(Copy copy, const char* call) {
  list_once(*optimizer_, call);
  StateDict state = optimizer_state(*optimizer_, copy);
  const ScalerSnapshot scaler = engine().snapshot();
  write_scaler(scaler, kScalerPrefix, state);
  window_.save(scaler.state.scale, copy, call, state);
  if (has_schedule_) {
    kernels::ScheduleOptions rule = schedule_.rule.read();
    std::int64_t position = schedule_.position.read();
    schedule_fields(
        [&](const char* name, auto value) { state.scalars[name] = static_cast<double>(value); },
        rule, position);
  }
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  for (std::size_t i = 0; masters_ && i < parameters.size(); ++i) {
    if (const at::Tensor codes = masters_->present_remainder(parameters[i]); codes.defined()) {
      state.tensors[remainder_name(i)] = saved_form(codes, copy);
    } else if (const at::Tensor master = masters_->current(parameters[i]); master.defined()) {
      state.tensors[master_name(i)] = saved_form(master, copy);
    }
  }
  return state;
}

Commit OptimizerCore::prepare_load(StateReader& from) {
  engine().require_between_rounds(from.call());
  list_once(*optimizer_, from.call());

  ScalerSnapshot scaler = engine().snapshot();
  if (from.has_prefix(kScalerPrefix)) scaler = read_scaler(scaler, kScalerPrefix, from);
  const bool scheduled = from.has_prefix("schedule.");
  kernels::ScheduleOptions rule;
  std::int64_t position = 0;
  if (scheduled) {
    schedule_fields([&](const char* name, auto& value) { from.read(name, value); }, rule, position);
    checked_schedule({.floor = rule.floor}, from.call());
  }
  const Window::Saved window = window_.read(scaler.state.scale, from);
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
    engine().restore(scaler);
    if (scheduled) attach(rule, position);
    window_.restore(window);
    divisor_.reset();
    engine().set_in_window(window_.open());
    if (!masters_) return;
    masters_->settle(*optimizer_);
    for (const auto& [parameter, master] : masters) masters_->assign(parameter, master);
    for (const auto& [parameter, codes] : remainders) masters_->assign_remainder(parameter, codes);
  };
}

}  // namespace ampengine::detail
