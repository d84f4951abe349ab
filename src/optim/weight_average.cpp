// `ParamStore`'s exponential moving average of the weights.
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "distributed/world.h"
#include "optim/param_store.h"
#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {

void ParamStore::track_average(double decay) {
  require(decay >= 0 && decay < 1, "track_average: decay is ", decay,
          "; it must be at least 0 and below 1");
  require_own_weights("track_average");
  average_decay_ = decay;
}

void ParamStore::start_averages() {
  if (!average_decay_) return;
  for (const auto& param : params_) {
    if (param->has_average() || !(param->weight.requires_grad() || param->held().grad().defined()))
      continue;
    require<std::logic_error>(
        !is_capturing(param->weight.device()),
        "step: a parameter's average is not there yet; run a step before capturing a CUDA graph");
    param->average = param->exact().to(wide_type(param->weight), false, /*copy=*/true);
  }
}

void ParamStore::move_averages(const std::vector<bool>& moved, const at::Tensor& skipped) {
  for (std::size_t i = 0; average_decay_ && i < params_.size(); ++i) {
    if (i >= moved.size() || !moved[i]) move_average(i, skipped);
  }
}

void ParamStore::move_average(std::size_t index, const at::Tensor& skipped) {
  Param& param = *params_[index];
  if (!average_decay_ || !param.has_average()) return;
  const at::Tensor now = param.exact().to(wide_type(param.weight));
  const at::Tensor& average = param.average = param.average.to(now.options());
  if (!skipped.is_cpu()) {
    average.copy_(at::where(skipped.to(average.device()).ne(0), average,
                            average.lerp(now, 1 - *average_decay_)));
  } else if (skipped.item<std::uint8_t>() == 0) {
    average.lerp_(now, 1 - *average_decay_);
  }
}

Commit ParamStore::show_average(const std::vector<at::Tensor>& buffers) {
  constexpr const char* kCall = "AverageScope";
  require<std::logic_error>(average_decay_.has_value(), kCall,
                            ": no average is kept; call track_average() before training");
  const c10::NoGradGuard no_grad;
  shard(kCall);
  const auto ranks = []() -> auto& { return distributed::World::get().group(ParallelMode::DATA); };
  if (sharded_) ranks().meet(kCall);
  std::vector<std::pair<at::Tensor, at::Tensor>> live;
  live.reserve(buffers.size() + params_.size());
  for (const at::Tensor& buffer : buffers) live.emplace_back(buffer, buffer.detach().clone());
  for (const auto& param : params_) {
    if (param->has_average()) live.emplace_back(param->weight, param->weight.detach().clone());
  }
  const auto put_back = [live] {
    for (const auto& [tensor, values] : live) {
      const c10::InferenceMode as_the_tensor(tensor.is_inference());
      const c10::NoGradGuard in_place;
      if (tensor.sizes() != values.sizes() || tensor.layout() != at::kStrided) {
        tensor.set_data(values);
      } else {
        without_expansion(tensor, tensor).copy_(without_expansion(values, tensor));
      }
    }
  };
  try {
    for (const auto& param : params_) {
      if (!param->has_average()) continue;
      const at::Tensor own = param->average.to(param->weight.scalar_type());
      param->weight.copy_(
          param->sharding ? gathered({.sharding = *param->sharding, .values = own}, ranks(), kCall)
                          : own);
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

void ParamStore::require_own_weights(const char* call) const {
  require<std::logic_error>(average_scopes_ == 0, call,
                            ": called inside an AverageScope, where the model has the averaged "
                            "weights; end the scope first, or use save_weights for those");
}

// Without a saved average, one that is kept here starts again, at the loaded weights.
Commit ParamStore::prepare_average_load(StateReader& from) {
  std::optional<double> decay;
  if (from.has_scalar("average_decay")) from.read("average_decay", decay.emplace());
  require(decay.value_or(0) < 1, from.call(), ": \"average_decay\" must be below 1");
  std::vector<std::pair<at::Tensor, bool>> loaded(params_.size());
  for (std::size_t i = 0; decay && i < params_.size(); ++i) {
    const std::string name = joined("average.", i);
    if (!from.has_tensor(name)) continue;
    loaded[i] = {from.copy_for(name, weights_[i], wide_type(weights_[i])),
                 from.sharding(name).has_value()};
  }
  return [=, this] {
    if (decay) average_decay_ = decay;
    for (std::size_t i = 0; i < params_.size(); ++i) {
      Param& param = *params_[i];
      auto [values, is_shard] = loaded[i];
      if (values.defined() && param.sharding && !is_shard) values = param.held_part(values).clone();
      const bool in_place = values.defined() && param.has_average() && values.is_cuda() &&
                            param.average.options().type_equal(values.options());
      param.average = in_place ? param.average.copy_(values) : values;  // for a CUDA graph
    }
  };
}

}  // namespace ampengine::detail
