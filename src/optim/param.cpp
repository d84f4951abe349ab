#include "optim/param.h"

#include <algorithm>

#include "distributed/sync.h"
#include "hooks/leaves.h"
#include "optim/param_store.h"
#include "runtime/device_memory.h"
#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

using OptionalSharding = std::optional<distributed::Sharding>;

/// What a holder with this `sharding` has of `values`. Undefined if they are another shard.
at::Tensor part_of(const OptionalSharding& sharding, const at::Tensor& values) {
  if (!distributed::is_stub(values)) return sharding ? sharding->own(values.detach()) : values;
  const distributed::Shard& shard = *distributed::shard_of(values);
  return sharding == shard.sharding ? shard.values : at::Tensor();
}

at::Tensor dense_part_of(const OptionalSharding& sharding, const at::Tensor& weight) {
  return as_plain(part_of(sharding, weight.tensor_data()));
}

/// Cuts a whole copy of a weight down. Any other change would need other ranks, and drops it.
void recut(at::Tensor& copy, const OptionalSharding& from, const OptionalSharding& to) {
  if (!copy.defined() || from == to) return;
  copy = !from && to && copy.sizes() == to->sizes ? to->own(copy).clone() : at::Tensor();
}

/// Whether the weight must have a master once it is in 16 bits.
bool needs_master(const at::Tensor& weight, const WeightRecord& record) {
  return record.master.exists() ||
         (weight.requires_grad() && std::ranges::any_of(record.params, [](const Param* param) {
            return param->store.makes_masters();
          }));
}

}  // namespace

Param::Param(ParamStore& its_store, at::Tensor its_weight)
    : weight(std::move(its_weight)),
      record(attach<WeightRecord>(weight)),
      store(its_store),
      record_owner_(attachment_slot(weight, typeid(WeightRecord))) {
  attach<distributed::WeightCopies>(weight) = {
      .check = require_loadable,
      .restart = [](const at::Tensor& each) { prepare_copies(each, each.tensor_data())(); }};
  record.params.push_back(this);
}

Param::~Param() { std::erase(record.params, this); }

const at::Tensor& Param::held() const {
  return sharding ? distributed::shard_of(weight)->values : weight;
}

at::Tensor Param::dense() const { return as_plain(held().tensor_data()); }

at::Tensor Param::held_part(const at::Tensor& values) const { return part_of(sharding, values); }

bool Param::uses_master() const {
  return is_narrow(weight) && (store.makes_masters() || record.master.exists());
}

Master& Param::master() {
  Master& master = record.master;
  for (at::Tensor* copy : {&master.values, &master.remainder})
    recut(*copy, master.sharding, sharding);
  if (master.sharding != sharding) master.sharding = sharding;
  return master;
}

at::Tensor Param::exact() {
  return is_narrow(weight) ? master().exact(dense()) : held().tensor_data();
}

void Param::shard(const distributed::Sharding& how) {
  recut(average, sharding, how);
  if (sharding != how) sharding = how;
  master();
}

void Param::unshard(distributed::Group& group, const char* call) {
  const auto whole = [&](const at::Tensor& own, const OptionalSharding& how) {
    if (!how || !own.defined()) return own;
    return gathered({.sharding = *how, .values = own}, group, call).to(own.device());
  };
  Master& kept = record.master;
  const Master whole_master = {.values = whole(kept.values, kept.sharding),
                               .remainder = whole(kept.remainder, kept.sharding)};
  average = whole(average, sharding);
  kept = whole_master;
  sharding.reset();
  distributed::set_shard(weight, nullptr);
}

kernels::OverflowCount* Param::overflow_count() {
  if (!weight.is_cuda() || backend_for(weight.device()) == nullptr) return &overflows_on_host_;
  if (!overflows_on_gpu_.defined() || overflows_on_gpu_.device() != weight.device()) {
    overflows_on_host_ = overflows();
    overflows_on_gpu_ = allocate_bytes(sizeof(kernels::OverflowCount), weight.device()).zero_();
    cached.reset();
  }
  return static_cast<kernels::OverflowCount*>(overflows_on_gpu_.mutable_data_ptr());
}

kernels::OverflowCount Param::overflows() const {
  if (!overflows_on_gpu_.defined()) return overflows_on_host_;
  const auto there = Readback(overflows_on_gpu_).get<kernels::OverflowCount>();
  return {.skips = overflows_on_host_.skips + there.skips,
          .last_skip = std::max(overflows_on_host_.last_skip, there.last_skip)};
}

void Param::forget_overflows() {
  overflows_on_host_ = {};
  if (overflows_on_gpu_.defined()) overflows_on_gpu_.zero_();
}

void require_loadable(const at::Tensor& weight, const char* call) {
  if (const WeightRecord* record = attached<WeightRecord>(weight)) {
    for (const Param* param : record->params) param->store.require_own_weights(call);
  }
}

Commit prepare_copies(const at::Tensor& weight, const at::Tensor& values, bool with_master) {
  if (!with_master && attached<WeightRecord>(weight) == nullptr) return [] {};
  auto& record = attach<WeightRecord>(weight);
  Master& master = record.master;
  with_master = is_narrow(weight) && (with_master || needs_master(weight, record));
  // A load may have given the weight another size, and may yet put the old one back.
  const bool fits =
      master.sharding
          ? master.sharding->fits(weight)
          : !master.exists() ||
                (master.remainder.defined() ? master.remainder : master.values).sizes() ==
                    weight.sizes();
  if (with_master && !master.exists() && fits)  // so that the commit need not allocate it
    master.as_fp32(dense_part_of(master.sharding, weight));
  return [=, &record, &master] {
    if (!fits || !with_master) master = {.sharding = fits ? master.sharding : std::nullopt};
    if (const at::Tensor own = part_of(master.sharding, values); with_master && own.defined())
      master.assign(dense_part_of(master.sharding, weight), own);
    for (Param* param : record.params) {
      at::Tensor& average = param->average;
      const bool can_cut = !param->sharding || param->sharding->fits(weight);
      const at::Tensor own = average.defined() && can_cut ? param->held_part(values) : at::Tensor();
      average = own.defined() && own.sizes() == average.sizes() ? average.copy_(own) : at::Tensor();
    }
  };
}

Commit prepare_narrowing(const at::Tensor& weight, c10::ScalarType type) {
  const c10::InferenceMode as_the_weight(weight.is_inference());
  auto* record = attached<WeightRecord>(weight);
  const bool keeps_digits = record != nullptr && needs_master(weight, *record);
  if (!keeps_digits || (is_narrow(weight) && record->master.sharding))
    return [=, narrow = weight.tensor_data().to(type)] { weight.set_data(narrow); };
  Master& master = record->master;
  const at::Tensor exact =
      is_narrow(weight) ? master.exact(as_plain(weight.tensor_data())) : weight.tensor_data();
  const at::Tensor own =
      master.sharding ? master.sharding->own(exact).clone() : exact.to(at::kFloat);
  return [=, &master, narrow = exact.to(type)] {
    weight.set_data(narrow);
    master = {.values = own, .sharding = master.sharding};
  };
}

}  // namespace ampengine::detail
