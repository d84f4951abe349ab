// What a `Step` keeps from one update to the next: reading, saving and loading it.
#include "optim/optimizer_state.h"
#include "step/step.h"

namespace ampengine::detail {
namespace {

std::string master_name(std::size_t index) { return joined("master.", index); }
std::string remainder_name(std::size_t index) { return joined("remainder.", index); }

std::string average_name(std::size_t index) { return joined("average.", index); }
constexpr const char* kAverageDecay = "average_decay";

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

StateDict Step::state(double scale, Copy copy, const char* call) {
  require<std::logic_error>(phase_ == Phase::kIdle || window_.batches() == 0, call,
                            ": called between backward() or unscale_() and step() in an "
                            "accumulation window; save after step()");
  require_own_weights(call);
  list_once(*optimizer_, call);
  StateDict state = optimizer_state(*optimizer_, copy);
  window_.save(scale, copy, state);
  schedule_.save(copy, state);
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  for (std::size_t i = 0; masters_ && i < parameters.size(); ++i) {
    if (const at::Tensor codes = masters_->present_remainder(parameters[i]); codes.defined()) {
      state.tensors[remainder_name(i)] = saved_form(codes, copy);
    } else if (const at::Tensor master = masters_->to_save(parameters[i]); master.defined()) {
      state.tensors[master_name(i)] = saved_form(master, copy);
    }
  }
  if (average_) state.scalars[kAverageDecay] = average_->decay;
  for (std::size_t i = 0; average_ && i < parameters.size(); ++i) {
    if (const at::Tensor values = average_->of(parameters[i]); values.defined())
      state.tensors[average_name(i)] = saved_form(values, copy);
  }
  return state;
}

// Without a saved average, one that is kept here starts again, at the loaded weights.
Commit Step::prepare_average_load(StateReader& from) {
  std::optional<double> decay;
  if (from.has_scalar(kAverageDecay)) from.read(kAverageDecay, decay.emplace());
  require(decay.value_or(0) < 1, from.call(), ": \"", kAverageDecay, "\" must be below 1");
  std::vector<std::pair<at::Tensor, at::Tensor>> loaded;
  for (const at::Tensor& parameter : all_parameters(*optimizer_)) {
    const std::string name = average_name(loaded.size());
    const c10::ScalarType type = is_narrow(parameter) ? at::kFloat : parameter.scalar_type();
    loaded.emplace_back(parameter, decay && from.has_tensor(name)
                                       ? from.copy_for(name, parameter, type)
                                       : at::Tensor());
  }
  return [=, this] {
    if (!decay && !average_) return;
    WeightAverage& average = average_ ? *average_ : average_.emplace();
    average.decay = decay.value_or(average.decay);
    for (const auto& [parameter, values] : loaded) {
      const at::Tensor old = average.of(parameter);  // a CUDA graph may point at it
      const bool in_place = old.defined() && values.defined() && old.is_cuda() &&
                            old.options().type_equal(values.options());
      average.set(parameter, in_place ? old.copy_(values) : values);
    }
  };
}

Commit Step::prepare_load(double scale, StateReader& from) {
  require_own_weights(from.call());
  list_once(*optimizer_, from.call());
  const Commit load_schedule = schedule_.prepare_load(from);
  const Commit load_average = prepare_average_load(from);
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
    load_schedule();
    load_average();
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
