// What a `Step` does to the weights between updates: their average, and their number of rows.
#include <c10/core/GradMode.h>

#include "step/step.h"

namespace ampengine::detail {

void Step::require_own_weights(const char* call) const {
  require<std::logic_error>(average_scopes_ == 0, call,
                            ": called inside an AverageScope, where the model has the averaged "
                            "weights; end the scope first, or use save_weights for those");
}

void Step::track_average(double decay) {
  require(decay >= 0 && decay < 1, "track_average: decay is ", decay,
          "; it must be at least 0 and below 1");
  require_own_weights("track_average");
  shard("track_average");
  WeightAverage average = average_.value_or(WeightAverage());
  average.decay = decay;
  average.start(held(all_parameters(*optimizer_)), masters());
  average_ = std::move(average);
}

Commit Step::show_average() {
  if (!average_) {
    throw std::logic_error(
        "AverageScope: no average is kept; call track_average() before training");
  }
  const WeightAverage& averages = *average_;
  const c10::NoGradGuard no_grad;
  shard("AverageScope");
  distributed::Group* ranks =
      sharded_ ? &distributed::World::get().group(ParallelMode::DATA) : nullptr;
  if (sharded_) ranks->meet("AverageScope");
  std::vector<std::pair<at::Tensor, at::Tensor>> own;
  for (const at::Tensor& parameter : all_parameters(*optimizer_)) {
    if (averages.of(held(parameter)).defined())
      own.emplace_back(parameter, parameter.detach().clone());
  }
  const auto put_back = [own] {
    const c10::NoGradGuard in_place;
    for (const auto& [parameter, values] : own) parameter.copy_(values);
  };
  try {
    for (const auto& [parameter, values] : own) {
      const at::Tensor average = averages.of(held(parameter));
      parameter.copy_(sharded_ ? gathered({.sharding = distributed::shard_of(parameter)->sharding,
                                           .values = average.to(parameter.scalar_type())},
                                          *ranks, "AverageScope")
                               : average);
    }
  } catch (...) {
    put_back();
    throw;
  }
  ++average_scopes_;
  return [this, put_back] {
    put_back();
    --average_scopes_;
  };
}

void Step::change_rows(const at::Tensor& parameter, const std::function<RowChange()>& checked,
                       const char* call) {
  require_own_weights(call);
  list_once(*optimizer_, call);
  require(parameter.defined() &&
              addresses_of(all_parameters(*optimizer_)).contains(parameter.unsafeGetTensorImpl()),
          call, ": the tensor is not one of this optimizer's parameters");
  require(parameter.dim() >= 1 && parameter.layout() == at::kStrided, call, ": the parameter is ",
          parameter.layout(), " ", parameter.sizes(), "; it must be dense, and have rows");
  require<std::logic_error>(phase_ == Phase::kIdle && !window_.started(), call,
                            ": gradients are waiting for their update; call it after the step() "
                            "or flush() that ends the accumulation window");
  const c10::NoGradGuard no_grad;
  RowChange change = checked();
  if (sync_) {
    for (at::Tensor* tensor : {&change.kept, &change.added})
      *tensor = distributed::GradientSync::agreed(parameter, *tensor, call);
  }
  // All shards move when rows do. Should the rest throw, the next step cuts the state again.
  shard(call);
  if (sharded_) sharded_state().unshard({parameter}, call);
  const Commit change_parameter = prepare_rows(*optimizer_, parameter, change, call);
  const Commit change_master = masters_ ? masters_->prepare_rows(parameter, change) : [] {};
  at::Tensor average = average_ ? average_->of(parameter) : at::Tensor();
  if (average.defined()) average = change.of(average, change.added);

  change_parameter();
  change_master();
  if (average_) average_->set(parameter, average);
  shard(call);
}

}  // namespace ampengine::detail
