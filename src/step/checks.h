#pragma once

#include <optional>

#include "hooks/write_watch.h"
#include "step/grad_state.h"
#include "step/model_watch.h"
#include "step/precision_watch.h"

namespace ampengine::detail {

/// Refuses the calls that have no right result, warns of slips, and samples gradients for the
/// precision report. It reads the step's state, and never writes it.
class Checks {
 public:
  /// `model` may be null.
  Checks(const ParamStore& params, const GradState& grads,
         std::shared_ptr<torch::nn::Module> model);

  // Each `before_` throws `std::logic_error` for a call out of order. `capture` is the CUDA graph
  // capture that is going on, or 0.
  void before_backward(const at::Tensor& loss, std::optional<double> weight);
  /// `scaled`: the wrapper has a loss scale.
  void before_pass(PassKind kind, bool scaled);
  void after_pass();
  void after_backward(const at::Tensor& loss, ModelWatch::Reached reached);
  /// Returns whether the batch that is under way counts, which it does unless `flush` is to follow.
  [[nodiscard]] bool before_unscale(std::uint64_t capture);
  void before_step(std::uint64_t capture);
  void before_flush();
  void before_closing(std::uint64_t capture, bool with_other_ranks);
  void before_update(std::uint64_t capture) const;
  void before_saving(const char* call) const;

  // Call one of these when the wrapper has changed the gradients, or the window.
  void after_change();
  void after_clearing();
  void after_update(bool was_weighted);

  std::optional<PrecisionWatch> precision;

 private:
  void check_gradients(const char* call);
  void join_capture(std::uint64_t capture, bool with_weight, const char* call);
  void require_window_kept(bool was_cleared, const char* call) const;
  void refuse_own_steps();
  void refuse_idle_passes();
  void forget_plain_pass_if_cleared();
  [[nodiscard]] bool were_cleared() const;

  const ParamStore* params_;
  const GradState* grads_;
  bool is_lbfgs_;
  bool is_fused_;
  std::optional<ModelWatch> model_watch_;
  /// The backward passes so far, while none has reached a parameter.
  std::optional<int> idle_passes_ = 0;
  bool has_plain_pass_ = false;

  std::vector<GradientMark> marks_;  ///< The gradients as the wrapper left them, in a window.
  bool is_left_over_ = false;        ///< They are those of the last update, which was a mean.
  // What a pass other than the wrapper's `backward` has found.
  bool has_added_to_left_over_ = false;
  bool has_added_to_cleared_ = false;

  std::uint64_t window_capture_ = 0;  ///< Of the window's first batch or weight.
  std::uint64_t unscale_capture_ = 0;

  /// After several passes without a step: a 16-bit weight, and its gradient.
  std::optional<WriteWatch> weight_watch_;
  std::optional<GradientMark> gradient_mark_;
  int passes_since_step_ = 0;
  int unseen_steps_ = 0;
};

}  // namespace ampengine::detail
