#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <optional>
#include <vector>

#include "optim/param.h"
#include "optim/rows.h"

namespace ampengine::detail {

class GradientOwner;

/// An optimizer's parameters, in the order of its groups. Whatever changes a parameter between
/// updates goes through here, so that its master, average, shard and state all follow. The groups
/// keep listing the weights themselves.
class ParamStore {
 public:
  /// `makes_masters`: each 16-bit weight gets a master when it first trains.
  ParamStore(torch::optim::Optimizer& optimizer, bool makes_masters, const char* call);
  ParamStore(const ParamStore&) = delete;
  ParamStore& operator=(const ParamStore&) = delete;
  ~ParamStore() = default;

  /// Reads the optimizer's groups again. It costs little if they are as they were.
  void refresh(const char* call);
  /// For an optimizer that has been moved to another address.
  void follow(torch::optim::Optimizer& optimizer) { optimizer_ = &optimizer; }

  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  [[nodiscard]] const std::vector<std::unique_ptr<Param>>& params() const { return params_; }
  [[nodiscard]] const std::vector<at::Tensor>& weights() const { return weights_; }
  [[nodiscard]] bool makes_masters() const { return makes_masters_; }

  /// Gives masters and state the form that the next update would, so that memory is freed now.
  void settle(const char* call);
  /// `change` is checked, and agreed between the ranks.
  void change_rows(const at::Tensor& weight, const RowChange& change, const char* call);

  /// The optimizer's state, the masters and the average. Sharded ones are stubs.
  [[nodiscard]] StateDict state(Copy copy, const char* call);
  /// Checks all that `from` has left, and changes nothing. The function that it returns loads it.
  /// `with_masters`: the weights that are loaded with it have masters.
  [[nodiscard]] Commit prepare_load(StateReader& from, bool with_masters = false);

  // The exponential moving average of the weights, or of their masters. In weight_average.cpp.
  void track_average(double decay);
  [[nodiscard]] std::optional<double> average_decay() const { return average_decay_; }
  /// Call before an update: each parameter that trains gets an average, if one is tracked.
  void start_averages();
  /// Moves the averages that the update's kernel has not. `skipped` is one byte, on any device.
  void move_averages(const std::vector<bool>& moved, const at::Tensor& skipped);
  void move_average(std::size_t index, const at::Tensor& skipped);
  /// Gives the weights their averages. The function that it returns puts them and `buffers` back.
  [[nodiscard]] Commit show_average(const std::vector<at::Tensor>& buffers);
  /// Throws while the weights are showing their averages.
  void require_own_weights(const char* call) const;
  [[nodiscard]] Commit prepare_average_load(StateReader& from);

  // With `shard_state`, all that is kept is cut into a shard for each DATA rank. In
  // sharded_state.cpp.
  [[nodiscard]] bool sharded() const { return sharded_; }
  /// Gives each weight its `Shard`. All ranks must call it.
  void start_sharding(const char* call);
  /// Refreshes, and if sharded cuts down any state that is full-size. It does not communicate.
  void shard(const char* call);
  /// Gathers whatever an earlier wrapper has sharded. All ranks must call it.
  void make_whole(const char* call);
  [[nodiscard]] bool has_sharded_state() const;

  /// Who must hear of the backward passes that reach these weights. It may be null.
  GradientOwner* owner = nullptr;

 private:
  void bind_shards(const char* call);
  void unshard(const std::vector<Param*>& some, const char* call) const;

  torch::optim::Optimizer* optimizer_;
  bool makes_masters_;
  std::vector<at::Tensor> weights_;
  std::vector<std::unique_ptr<Param>> params_;
  std::optional<double> average_decay_;
  int average_scopes_ = 0;
  bool sharded_ = false;
};

/// Throws, naming the cause, unless this optimizer's state can be sharded.
void require_shardable(const torch::optim::Optimizer& optimizer, const char* call);

}  // namespace ampengine::detail
