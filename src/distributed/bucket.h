#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "distributed/group.h"
#include "hooks/write_watch.h"

namespace ampengine::distributed {

/// Gradients that are summed over ranks in one call. It works on copies, so a rank's own gradients
/// can still grow afterwards, and be sent again.
class Bucket {
 public:
  Bucket(std::vector<at::Tensor> parameters, c10::ScalarType type, std::shared_ptr<Group> group);

  [[nodiscard]] const std::vector<at::Tensor>& parameters() const { return parameters_; }
  [[nodiscard]] const Group& group() const { return *group_; }
  [[nodiscard]] bool on_gpu() const { return flat_.is_cuda(); }

  /// Starts the sum of gradient x `factor`. A missing gradient counts as zero.
  void send(double factor);
  /// Starts the sum without reading the gradients.
  void send_as_is();
  [[nodiscard]] bool sent() const { return started_; }
  /// Whether `send` would now send something else than it did.
  [[nodiscard]] bool outdated(double factor) const;
  /// Waits for the all-reduce, and marks the bucket as not sent.
  void finish();
  [[nodiscard]] bool in_flight() const { return !pending_.finished(); }

  /// On a GPU: writes NaN into the i-th parameter's sum if any of the group's all-reduces so far
  /// was aborted, so that the step queued behind them is skipped. Every rank must call it.
  void spoil_unless_completed(std::size_t i) const;

  /// Makes the i-th parameter's gradient the sum x `factor`. Its type and layout are the same on
  /// every rank, whatever was there: fp32 for a 16-bit parameter if `wide`.
  void store(std::size_t i, double factor, bool wide) const;

 private:
  std::vector<at::Tensor> parameters_;
  std::shared_ptr<Group> group_;
  at::Tensor flat_;
  std::vector<at::Tensor> views_;
  std::vector<std::unique_ptr<detail::WriteWatch>> sent_;  ///< On each gradient that was sent.
  bool started_ = false;
  double sent_factor_ = 1;
  Pending pending_;
};

}  // namespace ampengine::distributed
