#include "distributed/sharding.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "distributed/sync.h"
#include "hooks/leaves.h"
#include "kernels/storage/compact_codes.h"
#include "runtime/layout.h"

namespace ampengine::distributed {
namespace {

/// Without what does not affect the layout: the stride of a dimension of size 1 is never used.
std::vector<std::int64_t> dense_strides(const at::Tensor& tensor) {
  if (!tensor.is_contiguous() && tensor.is_non_overlapping_and_dense()) {
    std::vector<std::int64_t> strides = tensor.strides().vec();
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.size(dim) == 1) strides[static_cast<std::size_t>(dim)] = 1;
    }
    return strides;
  }
  const at::DimVector strides = c10::contiguous_strides(tensor.sizes());
  return {strides.begin(), strides.end()};
}

/// Shards start where compact state's groups do, which also keeps them aligned for the kernels.
std::int64_t shard_length(std::int64_t elements, int ranks) {
  const std::int64_t round = std::int64_t{kernels::kGroupSize} * ranks;
  return (elements + round - 1) / round * kernels::kGroupSize;
}

at::Tensor empty_whole(const Sharding& sharding, const at::TensorOptions& options) {
  return at::empty_strided(sharding.sizes, sharding.strides, options);
}

at::Tensor stretch_of(const at::Tensor& dense, kernels::Span span) {
  return detail::in_memory_order(dense).narrow(0, span.offset, span.length);
}

/// Every rank of the group calls this. When a rank dies, Gloo fails the messages that have not
/// started, but waits out the time-out for those on their way. So this first waits for single bytes
/// that come after them: one from each rank says that its messages are here, and a second that it
/// has ours.
void finish_messages(std::vector<Pending> messages, Group& group, const char* call) {
  for (int round = 0; round < 2; ++round) {
    std::vector<Pending> awaited;
    for (int other = 0; other < group.size(); ++other) {
      if (other == group.rank()) continue;
      awaited.push_back(group.receive(at::empty({1}, at::kByte), other, call));
      messages.insert(messages.begin(), group.send(at::zeros({1}, at::kByte), other, call));
    }
    if (round == 1) awaited.insert(awaited.end(), messages.begin(), messages.end());
    Pending::wait_for_messages(std::move(awaited));
  }
}

}  // namespace

Sharding::Sharding(const at::Tensor& tensor, const Group& group, std::optional<int> its_owner)
    : sizes(tensor.sizes().vec()),
      strides(dense_strides(tensor)),
      elements(tensor.numel()),
      longest(its_owner ? elements : shard_length(elements, group.size())),
      ranks(group.size()),
      rank(group.rank()),
      owner(its_owner) {}

bool Sharding::fits(const at::Tensor& tensor) const {
  return tensor.sizes() == sizes && dense_strides(tensor) == strides;
}

kernels::Span Sharding::span(int of_rank) const {
  if (owner) return {.offset = 0, .length = of_rank == *owner ? elements : 0};
  const std::int64_t offset = std::min(elements, of_rank * longest);
  return {.offset = offset, .length = std::min(longest, elements - offset)};
}

at::Tensor Sharding::laid_out(const at::Tensor& whole) const {
  if (detail::is_plain(whole) && !whole.is_conj() && fits(whole)) return whole;
  return empty_whole(*this, whole.options()).copy_(whole);
}

at::Tensor Sharding::own(const at::Tensor& whole) const {
  const at::Tensor dense = laid_out(whole);
  if (owner && !sizes.empty()) return rank == *owner ? dense : dense.narrow(0, 0, 0);
  return stretch_of(dense, own_span());
}

Shard* shard_of(const at::Tensor& tensor) { return detail::attached<Shard>(tensor); }

void set_shard(const at::Tensor& tensor, std::shared_ptr<Shard> shard) {
  detail::attachment_slot(tensor, typeid(Shard)) = std::move(shard);
}

at::Tensor make_stub(Shard shard) {
  at::Tensor stub =
      empty_whole(shard.sharding, at::TensorOptions(shard.values.dtype()).device(c10::kMeta));
  set_shard(stub, std::make_shared<Shard>(std::move(shard)));
  return stub;
}

void gather_in_place(const std::vector<InPlace>& tensors, Group& group, const char* call) {
  std::vector<Pending> messages;
  double volume = 0;
  for (const auto& [whole, sharding] : tensors) {
    // So that autograd sees the write, and a lazy clone gets memory of its own.
    if (!whole.is_inference()) whole.unsafeGetTensorImpl()->bump_version();
    static_cast<void>(whole.mutable_data_ptr());
    const at::Tensor own = stretch_of(whole, sharding->own_span());
    for (int distance = 1; distance < group.size(); ++distance) {
      const int other = (group.rank() + distance) % group.size();
      const at::Tensor theirs = stretch_of(whole, sharding->span(other));
      if (theirs.numel() > 0) messages.push_back(group.receive(theirs, other, call));
      if (own.numel() > 0) messages.push_back(group.send(own, other, call));
      volume += static_cast<double>(own.nbytes());
    }
  }
  if (messages.empty()) return;
  messages.back().counted_as("all_gather", volume);
  finish_messages(std::move(messages), group, call);
}

at::Tensor gathered(const Shard& shard, Group& group, const char* call) {
  at::Tensor whole = empty_whole(shard.sharding, at::TensorOptions(shard.values.dtype()));
  shard.sharding.own(whole).copy_(shard.values.detach());
  gather_in_place({{.whole = whole, .sharding = &shard.sharding}}, group, call);
  return whole;
}

at::Tensor gathered_on_first(const Shard* shard, Group& group, const char* call) {
  at::Tensor whole;
  at::Tensor own;
  // No rank may start to wait for one that has run out of memory.
  group.agree(call, [&] {
    if (shard == nullptr) return;
    const Sharding& sharding = shard->sharding;
    if (group.rank() == 0) whole = empty_whole(sharding, at::TensorOptions(shard->values.dtype()));
    if (sharding.own_span().length == 0) return;
    if (group.rank() == 0) {
      sharding.own(whole).copy_(shard->values.detach());
    } else {
      own = shard->values.detach().cpu();
      own = sharding.owner && !sharding.sizes.empty() ? sharding.laid_out(own) : own.contiguous();
    }
  });
  std::vector<Pending> messages;
  if (own.defined()) messages.push_back(group.send(own, 0, call));
  for (int rank = 1; whole.defined() && rank < group.size(); ++rank) {
    const kernels::Span span = shard->sharding.span(rank);
    if (span.length > 0) messages.push_back(group.receive(stretch_of(whole, span), rank, call));
  }
  finish_messages(std::move(messages), group, call);
  return whole;
}

void require_same_stubs(const std::map<std::string, at::Tensor>& tensors, const char* call) {
  std::string lines;
  for (const auto& [name, tensor] : tensors) {
    if (!is_stub(tensor)) continue;
    lines += c10::str("sharded ", name, " of ", tensor.scalar_type(), " ", tensor.sizes(),
                      ", owner ", shard_of(tensor)->sharding.owner.value_or(-1), "\n");
  }
  require_same(World::get().group(ParallelMode::DATA), lines, call);
}

void gather_stubs(std::map<std::string, at::Tensor>& tensors, const char* call) {
  Group& group = World::get().group(ParallelMode::DATA);
  group.meet(call, " to gather sharded state");
  require_same_stubs(tensors, call);
  for (auto& [name, tensor] : tensors) {
    if (is_stub(tensor)) tensor = gathered(*shard_of(tensor), group, call);
  }
}

}  // namespace ampengine::distributed
