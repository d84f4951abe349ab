// What a `Step` keeps from one update to the next: reading, saving and loading it.
#include "optim/joined.h"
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
  if (in_backward_) in_backward_->add_overflows(sum);
  return sum;
}

void Step::forget_overflows() {
  unscale_table_.forget_overflows();
  table_.forget_overflows();
  if (in_backward_) in_backward_->forget_overflows();
}

StateDict Step::state(double scale, Copy copy, const char* call) {
  require<std::logic_error>(phase_ == Phase::kIdle || window_.batches() == 0, call,
                            ": called between backward() or unscale_() and step() in an "
                            "accumulation window; save after step()");
  require_no_update_begun(call);
  require_own_weights(call);
  list_once(*optimizer_, call);
  shard(call);
  StateDict state = optimizer_state(*optimizer_, copy);
  window_.save(scale, copy, state);
  schedule_.save(copy, state);
  if (average_) state.scalars[kAverageDecay] = average_->decay;
  const std::vector<at::Tensor> parameters = all_parameters(*optimizer_);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor own = held(parameters[i]);
    const auto add = [&](const std::string& name, const at::Tensor& values) {
      if (!values.defined()) return false;
      state.tensors[name] =
          sharded_
              ? distributed::make_stub(
                    {.sharding = distributed::shard_of(parameters[i])->sharding, .values = values})
              : saved_form(values, copy);
      return true;
    };
    if (average_) add(average_name(i), average_->of(own));
    if (!masters_ || add(remainder_name(i), masters_->present_remainder(own))) continue;
    if (is_narrow(own) && masters_->has(own))
      add(master_name(i), masters_->exact_values(own, /*may_wait=*/true));
  }
  if (sharded_ && copy == Copy::kYes) distributed::gather_stubs(state.tensors, call);
  return state;
}

// Without a saved average, one that is kept here starts again, at the loaded weights.
Commit Step::prepare_average_load(StateReader& from) {
  std::optional<double> decay;
  if (from.has_scalar(kAverageDecay)) from.read(kAverageDecay, decay.emplace());
  require(decay.value_or(0) < 1, from.call(), ": \"", kAverageDecay, "\" must be below 1");
  std::vector<std::tuple<at::Tensor, at::Tensor, bool>> loaded;
  for (const at::Tensor& parameter : all_parameters(*optimizer_)) {
    const std::string name = average_name(loaded.size());
    const bool saved = decay && from.has_tensor(name);
    loaded.emplace_back(parameter,
                        saved ? from.copy_for(name, parameter, wide_type(parameter)) : at::Tensor(),
                        saved && from.sharding(name));
  }
  return [=, this] {
    if (!decay && !average_) return;
    WeightAverage& average = average_ ? *average_ : average_.emplace();
    average.decay = decay.value_or(average.decay);
    for (const auto& [parameter, values, is_shard] : loaded) {
      const auto shard = distributed::shard_of(parameter);
      if (shard) average.set(shard->values, {});
      const at::Tensor old = average.of(parameter);  // a CUDA graph may point at it
      const bool in_place = old.defined() && values.defined() && old.is_cuda() && !is_shard &&
                            old.options().type_equal(values.options());
      average.set(is_shard ? shard->values : parameter, in_place ? old.copy_(values) : values);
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
  require(
      !in_backward_ || window.batches == 0, from.call(),
      ": the state has an open accumulation window, which update_in_backward cannot go on with");
  for (std::size_t group = 0; sharded_ && group < optimizer_->param_groups().size(); ++group) {
    const std::string name = joined("param_groups.", group, ".max_grad_norm");
    require(members_of(*optimizer_).front() == &*optimizer_ || !from.has_scalar(name) ||
                std::isinf(from.scalar(name)),
            from.call(),
            ": the state is of a joined LAMB that clips by itself, which shard_state cannot serve");
  }
  const Commit load_optimizer = prepare_optimizer_load(*optimizer_, from, masters_.has_value());

  return [=, this, call = from.call()] {
    load_optimizer();  // the last step that can fail
    load_schedule();
    load_average();
    if (window_.started() || window.batches > 0) gradient_scale_.after_clearing();
    window_.restore(window);
    divisor_.reset();
    drop_shard_gradients();
    phase_ = Phase::kIdle;
    settle(call);
    if (!masters_) return;
    for (const auto& [parameter, master] : masters)
      masters_->assign(held(parameter), held_part(parameter, master));
    for (const auto& [parameter, codes] : remainders)
      masters_->assign_remainder(held(parameter), held_part(parameter, codes));
  };
}

void Step::settle(const char* call) {
  shard(call);
  if (masters_) masters_->settle(*optimizer_, sharded_);
}

void Step::after_load(LossScale& scale) {
  if (window_.open()) gradient_scale_.after_backward(all_parameters(*optimizer_), scale);
}

}  // namespace ampengine::detail
