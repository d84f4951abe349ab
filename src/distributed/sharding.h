// Tensors that are cut into a shard for each rank.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "distributed/group.h"
#include "kernels/tables.h"

namespace ampengine::distributed {

/// Which elements of a tensor each rank of a group has. A shard is one stretch of the tensor's
/// memory, and may be empty. It depends on no other tensor, so it stays when parameters are added.
struct Sharding {
  /// Equal shards in the order of the ranks or, with an `owner`, the whole tensor on that rank.
  Sharding(const at::Tensor& tensor, const Group& group, std::optional<int> its_owner = {});
  bool operator==(const Sharding&) const = default;

  [[nodiscard]] bool fits(const at::Tensor& tensor) const;
  [[nodiscard]] kernels::Span span(int of_rank) const;
  [[nodiscard]] kernels::Span own_span() const { return span(rank); }

  /// `whole`, or a copy of it, with this layout.
  [[nodiscard]] at::Tensor laid_out(const at::Tensor& whole) const;
  /// This rank's shard: a view of `whole` if that has this layout. It is a vector, but with an
  /// `owner` it has the tensor's dimensions, and no rows on other ranks.
  [[nodiscard]] at::Tensor own(const at::Tensor& whole) const;

  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;  ///< Dense.
  std::int64_t elements;
  std::int64_t longest;  ///< The length of all shards but the last ones.
  int ranks;
  int rank;
  std::optional<int> owner;
};

/// This rank's shard of a tensor.
struct Shard {
  Sharding sharding;
  at::Tensor values;
};

/// A sharded parameter carries a shard whose `values` are a view of it. That tensor takes the
/// parameter's place in the update: its `.grad` is the shard's mean gradient. Null if it has
/// none.
Shard* shard_of(const at::Tensor& tensor);
void set_shard(const at::Tensor& tensor, std::shared_ptr<Shard> shard);

/// A *stub* stands for a sharded tensor among whole ones, as in a `StateDict`. It has the whole
/// tensor's shape and type, and carries the shard. It is on the meta device, so that code which
/// does not know of stubs cannot read a wrong value.
at::Tensor make_stub(Shard shard);
inline bool is_stub(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_meta() && shard_of(tensor) != nullptr;
}
/// A stub's shard, and any other tensor itself.
inline at::Tensor held_values(const at::Tensor& tensor) {
  return is_stub(tensor) ? shard_of(tensor)->values : tensor;
}

// All of the group's ranks must call these together.

/// A dense CPU tensor that has this rank's shard, and is to get the others'.
struct InPlace {
  at::Tensor whole;
  const Sharding* sharding;
};
/// Each shard goes straight from its rank's tensor into the others'.
void gather_in_place(const std::vector<InPlace>& tensors, Group& group, const char* call);
/// The whole tensor, on the CPU, where a collective that has failed cannot pass for a result.
at::Tensor gathered(const Shard& shard, Group& group, const char* call);
/// The whole tensor on the first rank, and undefined on the others. Ranks with nothing to send may
/// give null.
at::Tensor gathered_on_first(const Shard* shard, Group& group, const char* call);
/// Throws on all DATA ranks unless they have the same stubs.
void require_same_stubs(const std::map<std::string, at::Tensor>& tensors, const char* call);
/// Replaces each stub by the whole tensor, on all DATA ranks.
void gather_stubs(std::map<std::string, at::Tensor>& tensors, const char* call);

}  // namespace ampengine::distributed
