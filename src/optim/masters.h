#pragma once

#include <torch/optim/optimizer.h>

#include <unordered_map>
#include <utility>
#include <vector>

#include "distributed/sync.h"
#include "optim/fused_options.h"
#include "optim/rows.h"

namespace ampengine::detail {

inline bool is_narrow(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
}

/// The type in which sums and averages of the tensor's values are kept.
inline c10::ScalarType wide_type(const at::Tensor& tensor) {
  return is_narrow(tensor) ? at::kFloat : tensor.scalar_type();
}

inline bool takes_remainder(kernels::RuleId rule, c10::ScalarType weights) {
  return rule == kCompactAdam && weights == at::kBFloat16;
}

/// Gives each parameter that has a 16-bit gradient the same gradient in fp32. Autograd then adds
/// later gradients to it in fp32.
void widen_gradients(const std::vector<at::Tensor>& parameters);
/// Gives each 16-bit parameter's gradient the parameter's type again.
void narrow_gradients(const std::vector<at::Tensor>& parameters);

/// The fp32 masters of 16-bit weights. The optimizer's groups keep listing the weights, so its
/// `zero_grad`, its state and groups added later need no translation.
///
/// A master's element is valid only if it rounds to the weight's. Otherwise the user has written to
/// the weight, and that value is used.
///
/// A bf16 weight may have an 8-bit remainder instead. Asking for one form converts the other.
///
/// Both belong to the parameter, so that a later wrapper goes on from them.
class Masters {
 public:
  /// Holds on to the memory of the trainable fp32 parameters, which becomes their masters when they
  /// are given 16-bit memory.
  explicit Masters(const std::vector<at::Tensor>& parameters);
  /// Whether a 16-bit parameter has a master or remainder from an earlier wrapper.
  static bool were_kept_for(const at::Tensor& parameter);

  /// Gives each master or remainder the form that its group asks for, as the next step would.
  /// `sharded`: they are those of the parameters' shards.
  void settle(const torch::optim::Optimizer& optimizer, bool sharded);
  /// Gives `to` the master or remainder of the 16-bit `from`, if that has one, after `convert`.
  void move(const at::Tensor& from, const at::Tensor& to,
            const std::function<at::Tensor(const at::Tensor&)>& convert);
  void forget(const at::Tensor& parameter);

  /// The parameter's master in the order of the dense tensor `model`, made if it is missing. It is
  /// not compared with the weight. Undefined unless the parameter is 16-bit.
  at::Tensor stored(const at::Tensor& parameter, const at::Tensor& model);
  /// The same for a bf16 parameter's remainder.
  at::Tensor remainder(const at::Tensor& parameter, const at::Tensor& model);
  /// The remainder as it is, or undefined if the parameter has none.
  [[nodiscard]] at::Tensor present_remainder(const at::Tensor& parameter) const;
  /// The master as it is, or undefined if the parameter has none, or has a remainder.
  [[nodiscard]] at::Tensor present_master(const at::Tensor& parameter) const;
  [[nodiscard]] bool has(const at::Tensor& parameter) const {
    return pairs_.contains(parameter.unsafeGetTensorImpl());
  }
  /// The master with the user's writes taken in, or undefined if there is none.
  at::Tensor current(const at::Tensor& parameter);
  /// The weight with all the digits that are kept of it. Unlike `current`, it leaves the master as
  /// it is, as the user may yet put the old weight back. Do not write to the result. `may_wait`:
  /// for the GPU, to find out whether it can do without a copy.
  at::Tensor exact_values(const at::Tensor& parameter, bool may_wait = false);
  /// Call before the parameter itself changes.
  [[nodiscard]] Commit prepare_rows(const at::Tensor& parameter, const RowChange& change);
  /// Allocates what `assign` would.
  void reserve(const at::Tensor& parameter);
  /// Puts `values` into the master or remainder, if the parameter is 16-bit.
  void assign(const at::Tensor& parameter, const at::Tensor& values);
  /// Copies `codes` into the remainder, if the parameter is bf16.
  void assign_remainder(const at::Tensor& parameter, const at::Tensor& codes);

 private:
  struct Pair {
    at::Tensor master = {};
    /// If defined, this is used, and `master` is kept only as a CUDA graph may point at it.
    at::Tensor remainder = {};
  };

  struct Entry {
    at::Tensor parameter;  ///< Keeps the address that is the map's key from being reused.
    std::shared_ptr<Pair> pair;
  };
  Pair& pair_for(const at::Tensor& parameter);

  std::unordered_map<const void*, Entry> pairs_;
  /// Resets the master from its weight when `sync_model_param` finds that the ranks differed.
  distributed::SyncListener listener_{[this](const at::Tensor& parameter) {
    const auto shard = distributed::shard_of(parameter);
    for (const at::Tensor& each : {parameter, shard ? shard->values : at::Tensor()}) {
      if (has(each)) assign(each, each);
    }
  }};
};

/// Lets any optimizer work on masters: between `enter` and `leave`, each trainable 16-bit parameter
/// is its master. `leave` rounds the masters into the weights.
class MastersInPlace {
 public:
  /// With null `masters` it does nothing.
  MastersInPlace(Masters* masters, torch::optim::Optimizer& optimizer);
  ~MastersInPlace();
  MastersInPlace(const MastersInPlace&) = delete;
  MastersInPlace& operator=(const MastersInPlace&) = delete;

  void enter();
  void leave();

 private:
  Masters* masters_;
  torch::optim::Optimizer* optimizer_;
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_;  ///< Parameter and 16-bit memory.
};

}  // namespace ampengine::detail
