#pragma once

#include <optional>
#include <vector>

#include "optim/param_store.h"
#include "runtime/device_memory.h"
#include "step/backward_pass.h"

namespace ampengine::detail {

/// Where an optimizer is in its step. The phases come in this order, and some may be left out.
enum class Phase : std::uint8_t {
  kIdle,      ///< Between batches. An accumulation window may be open.
  kBackward,  ///< This batch has had a backward pass of the wrapper's own.
  kClosed,    ///< The window has ended, and its update is next.
  kUnscaled,  ///< The window has ended, and the user has called `unscale_`.
  kFailed,    ///< The update threw after the window had ended, and may be tried again.
  kDone,      ///< Updated, skipped or given up. Only the update of the loss scale is left.
};

/// What an optimizer's `.grad` holds now: this rank's mean over the batches of the accumulation
/// *window* so far, by their weights if they have any. It alone writes the phase.
class GradState {
 public:
  /// `is_wide`: the gradients of 16-bit parameters are fp32, as in any window of several batches.
  GradState(ParamStore& params, std::int64_t length, bool is_wide);

  [[nodiscard]] Phase phase() const { return phase_; }
  [[nodiscard]] std::int64_t length() const { return length_; }
  [[nodiscard]] bool is_wide() const { return blend_.widens; }
  /// The window's finished batches. The one that is under way does not count.
  [[nodiscard]] std::int64_t batches() const { return batches_; }
  [[nodiscard]] bool is_open() const { return batches_ > 0 && phase_ < Phase::kClosed; }
  /// Whether the window has a batch that `flush` could update with.
  [[nodiscard]] bool is_started() const { return batches_ > 0 || phase_ != Phase::kIdle; }
  [[nodiscard]] bool next_step_updates() const { return batches_ + 1 >= length_; }
  /// Whether `backward` was given weights; unset before its first call for this update.
  [[nodiscard]] std::optional<bool> weighted() const { return weighted_; }
  [[nodiscard]] double weight() const { return weight_; }
  /// How many batches or tokens the mean is over, with or without the batch that is under way.
  [[nodiscard]] double count(bool with_batch) const;
  /// Whether any pass has added to the batch that is under way.
  [[nodiscard]] bool batch_has_pass() const { return batch_has_pass_; }
  /// Whether `.grad` holds a share from another loss's backward pass, which `zero_grad` would drop.
  [[nodiscard]] bool has_outside_pass() const { return before_outside_.has_value(); }
  /// Whether such a pass may have been meant for these parameters, like a plain `loss.backward()`.
  [[nodiscard]] bool has_unclear_pass() const {
    return before_outside_ && before_outside_->may_be_own;
  }
  /// Whether a CUDA graph has a backward pass, whose replays add to `.grad` unseen.
  [[nodiscard]] bool is_captured() const { return captured_; }
  /// Grows whenever a pass or this class writes to the gradients, but not when the user does.
  [[nodiscard]] std::int64_t writes() const { return writes_; }
  /// Above 0 if a pass or `unscale_` has met an overflow since the last update.
  [[nodiscard]] DeviceValue<float>& noted() { return noted_; }
  [[nodiscard]] bool may_have_noted() const { return may_have_noted_ || captured_; }

  // The events of a step, in their order.
  void zero(bool set_to_none);
  void begin_backward(std::optional<double> weight);
  Blend begin_pass(PassKind kind);
  void end_pass(PassKind kind, const at::Tensor& overflowed);
  void end_backward(std::optional<double> weight);
  /// Ends a backward pass that failed before it changed a gradient.
  void cancel_backward();
  /// Ends a pass that failed half-way. With `keeps_window`, the window still ends when it would
  /// have.
  void drop(bool keeps_window);
  /// Counts a batch that is not the last.
  void end_batch();
  /// Ends the window, and returns `count`. Later calls only return it again.
  double close(bool with_batch);
  void after_unscaling();
  void after_failed_update();
  void after_update();
  /// Goes back to `kIdle`, with an empty window. The gradients stay as they are.
  void reset();

  /// Writes nothing unless the window is open.
  void save(Copy copy, StateDict& to) const;
  [[nodiscard]] Commit prepare_load(StateReader& from);

 private:
  /// The gradients, and what they were the mean over, before a pass that is not the wrapper's own.
  struct Backup {
    std::vector<std::pair<at::Tensor, at::Tensor>> gradients;
    at::Tensor noted;
    double held;
    bool batch_has_pass;
    bool may_be_own = false;  ///< One of the passes since came from no other wrapper.
  };

  /// Sets the blend for passes that have this `weight` in a mean over `count`.
  void aim_at(double count, double weight);
  /// Makes `.grad` the mean over `count`, of which the batches that it lacks added nothing.
  void settle(double count);
  void prepare_to_add();
  void undo_outside_passes();
  void clear_window();

  ParamStore* params_;
  std::int64_t length_;
  Phase phase_ = Phase::kIdle;
  std::int64_t batches_ = 0;
  std::int64_t dropped_ = 0;  ///< The window's batches whose gradients were dropped.
  std::optional<bool> weighted_;
  double weight_ = 0;  ///< The sum of the weights.
  double held_ = 0;    ///< The count of batches or tokens that `.grad` is the mean over now.
  double aim_ = 1;     ///< The count that `.grad` will be the mean over after the next pass.
  Blend blend_;
  at::Tensor blend_on_gpu_;  ///< The blend's two factors, for a CUDA graph to read at each replay.
  bool captured_ = false;
  bool batch_has_pass_ = false;
  std::optional<Backup> before_outside_;
  std::int64_t writes_ = 0;
  std::int64_t zeroed_at_ = -1;  ///< `writes_` after the last `zero`.
  DeviceValue<float> noted_;
  bool may_have_noted_ = false;
};

}  // namespace ampengine::detail
