#include "io/shard_reader.h"

#include "amp/wrappers.h"
#include "io/checkpoint_format.h"
#include "optim/param_state.h"

namespace ampengine::io {
namespace {

/// A tensor of another shape stays whole, for the load to refuse.
at::Tensor cut_to_stub(const distributed::Sharding& sharding, const at::Tensor& whole) {
  if (whole.sizes() != sharding.sizes) return whole;
  return distributed::make_stub({.sharding = sharding, .values = sharding.own(whole).clone()});
}

}  // namespace

ShardReader::ShardReader(const Header& header, bool cuts_weights) : cuts_weights_(cuts_weights) {
  for (const TensorInfo& info : header.tensors) in_file_.insert(info.name);
}

void ShardReader::add(const OptimizerPart& part, const std::vector<NamedTensor>& parameters,
                      const ModelMatch& match) {
  const bool sharded =
      part.optimizer.wrapper != nullptr && part.optimizer.wrapper->step().params().sharded();
  for (const NamedTensor& named : parameters) {
    const distributed::Shard* shard = sharded ? distributed::shard_of(named.tensor) : nullptr;
    const bool cuts = shard != nullptr && shard->sharding.fits(named.tensor);
    const bool alone = listed_.insert(named.tensor.unsafeGetTensorImpl()).second;
    const std::optional<std::string> weight = match.only_source_of(named.tensor);
    if (cuts_weights_ && weight && weight->starts_with(kModelPrefix)) {
      const std::string name = weight->substr(std::string_view(kModelPrefix).size());
      for (const std::string& each : {*weight, kRemainderPrefix + name}) {
        tensors_.erase(each);
        if (cuts && alone) tensors_.emplace(each, shard->sharding);
      }
    }
    if (!cuts || !alone) continue;
    for (const std::string& name : named.names) {
      tensors_.emplace(part.prefix + "average." + name, shard->sharding);
      states_.emplace(part.prefix + "state." + name + ".", State{.sharding = shard->sharding});
    }
  }
}

at::Tensor ShardReader::cut(const std::string& name, const at::Tensor& tensor) {
  if (const auto found = tensors_.find(name); found != tensors_.end())
    return cut_to_stub(found->second, tensor);
  const std::size_t field = name.rfind('.') + 1;
  const auto found = states_.find(name.substr(0, field));
  if (found == states_.end()) return tensor;
  return cut_state(found->first, name.substr(field), found->second, tensor);
}

at::Tensor ShardReader::cut_state(const std::string& prefix, const std::string& field, State& state,
                                  const at::Tensor& tensor) const {
  if (field == "order") return state.order = tensor;
  if (!in_file_.contains(prefix + "scales")) return cut_to_stub(state.sharding, tensor);
  if (!state.same_groups) {
    state.same_groups = state.order.defined() == in_file_.contains(prefix + "order") &&
                        detail::is_order_of(state.order, state.sharding);
  }
  if (!*state.same_groups) return tensor;
  return cut_to_stub(
      field == "scales" ? detail::sharding_of_scales(state.sharding) : state.sharding, tensor);
}

}  // namespace ampengine::io
