#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "optim/state_reader.h"
#include "step/gradient_marks.h"

namespace ampengine::detail {

/// An accumulation window: the batches whose gradients add up to one update. Gradients are summed
/// as they come, and the step divides them by what `close` returns, along with the loss scale.
class Window {
 public:
  /// What an open window saves.
  struct Saved {
    std::int64_t batches = 0;
    std::int64_t dropped = 0;
    bool weighted = false;
    double weight = 0;
    double unit = 0;
    std::vector<at::Tensor> gradients = {};  ///< One for each parameter; undefined for none.
  };

  Window(torch::optim::Optimizer& optimizer, std::int64_t length)
      : optimizer_(&optimizer), length_(length) {}

  /// The power of two at or above a weight, and 0 for 0.
  static double unit_for(double weight);

  [[nodiscard]] std::int64_t length() const { return length_; }
  /// Whether it holds finished batches that wait for their update.
  [[nodiscard]] bool open() const { return batches_ > 0 && !closed_; }
  /// How many of them. The batch that is under way does not count.
  [[nodiscard]] std::int64_t batches() const { return batches_; }
  /// Whether `backward` was given weights; unset before its first call.
  [[nodiscard]] std::optional<bool> weighted() const { return weighted_; }
  /// Multiply the gradients by this to get their sum over batches or tokens.
  [[nodiscard]] double unit() const { return unit_ > 0 ? unit_ : 1; }
  [[nodiscard]] bool next_step_updates() const { return batches_ + 1 >= length_; }
  /// Whether it holds anything for `flush`.
  [[nodiscard]] bool started() const { return batches_ > 0 || weighted_.has_value(); }
  /// Whether the gradients are sums or weighted, which only `close` can undo.
  [[nodiscard]] bool accumulating() const {
    return batches_ > 0 || weighted_.value_or(false) || (started() && length_ > 1);
  }

  /// Call before each of the calls below, with the CUDA graph capture that is going on, or 0. The
  /// host counts batches and weights, and a replay runs no host code, so this throws unless every
  /// replay would have the divisor that the capture has.
  void join_capture(std::uint64_t capture, bool with_weight, const char* call);

  /// Gets the gradients ready for more, and returns the factor for the loss.
  double begin_backward(std::optional<double> weight);
  void end_backward(std::optional<double> weight);
  /// In its place, for a backward pass that failed before it changed a gradient.
  void undo_backward();
  /// The gradients so far are lost. The window ends when it would have, with the mean of the rest.
  void drop_gradients();
  /// Counts a batch that is not the last.
  void end_batch();

  /// Returns the divisor that turns the summed gradients into their mean: 0 if all weights were 0.
  /// `with_batch`: one more batch has been added since `end_batch`.
  double close(bool with_batch);
  void clear();

  /// Writes nothing unless the window is open. `scale` is the loss scale that the gradients have.
  void save(double scale, Copy copy, StateDict& to) const;
  /// Changes nothing. The gradients are made to have the loss scale `scale`.
  [[nodiscard]] Saved read(double scale, StateReader& from) const;
  void restore(const Saved& saved);

 private:
  [[nodiscard]] bool was_cleared() const;

  torch::optim::Optimizer* optimizer_;
  std::int64_t length_;
  std::int64_t batches_ = 0;
  std::int64_t dropped_ = 0;  ///< How many of them have lost their gradients.
  double weight_ = 0;
  /// Losses are multiplied by weight / unit, where this is the power of two at or above the largest
  /// weight so far. No token count can then overflow fp16. 0 until there is a weight above 0.
  double unit_ = 0;
  std::optional<bool> weighted_;
  std::uint64_t capture_ = 0;  ///< The CUDA graph capture of the first batch or weight.
  bool closed_ = false;
  std::vector<at::Tensor> with_gradients_;  ///< The parameters with a gradient at `end_batch`.
  std::vector<GradientMark> marks_;  ///< Theirs, after the last `end_batch` or `end_backward`.
};

}  // namespace ampengine::detail
