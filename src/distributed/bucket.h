#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "distributed/bucket_plan.h"
#include "distributed/group.h"

namespace ampengine::distributed {

/// Parts of tensors that travel in one collective: a reduce-scatter, which leaves each rank the sum
/// of its own shards, or an all-gather. It has memory only while it travels, and for that sum.
class Bucket {
 public:
  /// Gives the values of the tensor with this number as a vector, or an undefined tensor for none.
  using Vectors = std::function<at::Tensor(std::size_t tensor)>;

  /// `sums` has the device, and the type in which sums travel.
  Bucket(BucketLayout layout, at::TensorOptions sums, std::shared_ptr<Group> group);

  /// The numbers of its tensors, each once.
  [[nodiscard]] const std::vector<std::size_t>& tensors() const { return tensors_; }
  [[nodiscard]] Group& group() const { return *group_; }
  [[nodiscard]] c10::Device device() const { return sums_.device(); }
  [[nodiscard]] c10::ScalarType sum_type() const { return sums_.dtype().toScalarType(); }

  /// Starts the sum of values x `factor`. Missing values count as zeros.
  void start_sum(const Vectors& values, double factor);
  /// Starts to give each tensor the other ranks' shards of it. They travel as `type`.
  void start_gather(const Vectors& tensors, c10::ScalarType type);
  [[nodiscard]] bool in_flight() const { return static_cast<bool>(on_arrival_); }
  /// Whether `finish` would return without blocking the host.
  [[nodiscard]] bool ready() const { return pending_.ready(); }
  void finish();

  /// Writes the sum x `factor` into `shards`, which are this rank's, and frees it.
  void take_sum(double factor, const Vectors& shards);
  void drop_sum() { sum_.reset(); }

 private:
  [[nodiscard]] bool has_own_row(const Block& block) const;

  BucketLayout layout_;
  at::TensorOptions sums_;
  std::shared_ptr<Group> group_;
  std::vector<std::size_t> tensors_;
  bool padded_;  ///< Whether the blocks leave gaps.
  Pending pending_;
  std::function<at::Tensor()> on_arrival_;  ///< Holds the buffers, and returns the sum, if any.
  at::Tensor sum_;
};

}  // namespace ampengine::distributed
