// One parameter of an optimizer, with every copy of its value.
#pragma once

#include <array>
#include <vector>

#include "kernels/tables.h"
#include "optim/master.h"
#include "optim/state_reader.h"

namespace ampengine::detail {

class Param;
class ParamStore;

/// The part that is attached to the weight itself. So a later optimizer goes on from it, and a call
/// that is given only the model finds the rest.
struct WeightRecord {
  Master master;
  bool has_trained = false;
  std::vector<Param*> params;  ///< One for each living store that has the weight, oldest first.
};

/// A parameter's row in the kernels' table as the last update found it, and what that rested on.
/// While none of it changes, `gather_ready` reuses the row.
struct CachedRow {
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  kernels::ParamRow row;
  c10::Device device;
  c10::ScalarType weight_type;
  c10::ScalarType grad_type;
  at::DimVector sizes;
  /// The state's arrays and step count, the master or remainder, and the average.
  std::array<Weak, kernels::kMaxState + 3> tensors;
};

class Param {
 public:
  Param(ParamStore& its_store, at::Tensor its_weight);
  ~Param();
  Param(const Param&) = delete;
  Param& operator=(const Param&) = delete;

  /// The tensor that this rank updates, and whose `.grad` the update reads: the weight or its
  /// shard.
  [[nodiscard]] const at::Tensor& held() const;
  /// Its values, as a dense tensor outside autograd.
  [[nodiscard]] at::Tensor dense() const;
  /// The part that this rank holds of `values`, which have the weight's shape and may be a stub.
  [[nodiscard]] at::Tensor held_part(const at::Tensor& values) const;

  /// One that a resize has left behind does not count.
  [[nodiscard]] bool has_average() const {
    return average.defined() && average.sizes() == held().sizes();
  }
  /// Whether an update goes to a master, which it makes if there is none yet.
  [[nodiscard]] bool uses_master() const;
  /// The weight's master, cut like `held`. One that another optimizer has cut otherwise is dropped.
  Master& master();
  /// `held` with all the digits that are kept of it. Do not write to the result.
  at::Tensor exact();

  /// Keeps only this rank's shard of the master and the average.
  void shard(const distributed::Sharding& how);
  /// Makes them whole. All of the group's ranks must call it.
  void unshard(distributed::Group& group, const char* call);

  /// Where the kernels count the skips that this parameter causes: on its device.
  kernels::OverflowCount* overflow_count();
  /// Waits for the GPU.
  [[nodiscard]] kernels::OverflowCount overflows() const;
  void forget_overflows();

  const at::Tensor weight;
  WeightRecord& record;
  ParamStore& store;
  at::Tensor average;  ///< Of `held`. It starts at the first update that finds none.
  std::optional<CachedRow> cached;
  std::optional<distributed::Sharding> sharding;

 private:
  std::shared_ptr<void> record_owner_;  ///< A new post-accumulate hook would free `record`.
  kernels::OverflowCount overflows_on_host_;
  at::Tensor overflows_on_gpu_;
};

// These take any tensor, whether or not an optimizer has it.

/// Throws if the tensor is showing its average, as a load into it would be undone.
void require_loadable(const at::Tensor& weight, const char* call);
/// For a weight that is about to be overwritten with `values`, which may be a stub. The result
/// gives them to its master, unrounded, and to its averages. `with_master`: even if it has none.
[[nodiscard]] Commit prepare_copies(const at::Tensor& weight, const at::Tensor& values,
                                    bool with_master = false);
/// The result gives the weight the 16-bit `type`. If it trains, its master keeps all its digits.
[[nodiscard]] Commit prepare_narrowing(const at::Tensor& weight, c10::ScalarType type);

}  // namespace ampengine::detail
