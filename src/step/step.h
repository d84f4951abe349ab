#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "ampengine/optim/optimizer_ref.h"
#include "ampengine/optim/step_result.h"
#include "distributed/gradient_sync.h"
#include "optim/masters.h"
#include "optim/param_groups.h"
#include "optim/param_table.h"
#include "optim/sharded_state.h"
#include "optim/weight_average.h"
#include "step/backward_update.h"
#include "step/gradient_scale.h"
#include "step/gradient_watch.h"
#include "step/loss_scale.h"
#include "step/model_watch.h"
#include "step/precision_watch.h"
#include "step/step_schedule.h"
#include "step/window.h"

namespace ampengine::detail {

/// Where an optimizer is in its step. The phases come in this order, and some may be left out.
enum class Phase : std::uint8_t {
  kIdle,      ///< Between batches. An accumulation window may be open.
  kBackward,  ///< This batch has had a backward pass.
  kSynced,    ///< The gradients are whole and averaged over the ranks, but still scaled.
  kUnscaled,
  kFailed,  ///< The update threw, and left the gradients unscaled. It may be tried again.
  kDone,    ///< Updated, skipped or given up. Only the update of the loss scale is left.
};

struct StepOptions {
  std::optional<c10::ScalarType> dtype = std::nullopt;
  std::optional<double> max_norm = std::nullopt;
  std::int64_t accumulation_steps = 1;
  DataParallelOptions data_parallel = {.enabled = false};
  bool with_masters = false;
  bool update_in_backward = false;
};

/// One optimizer's training step: backward, average over ranks, check the gradients, decide whether
/// to skip, and update. Several steps may share a loss scale, which their caller updates.
class Step {
 public:
  /// `model` may be null. `call` is for messages.
  Step(OptimizerRef optimizer, const StepOptions& options, const LossScale& scale,
       std::shared_ptr<torch::nn::Module> model, const char* call);

  // `AMPOptimizer`'s calls. `closure` may be empty.
  void zero_grad(bool set_to_none);
  void backward(LossScale& scale, const at::Tensor& loss, std::optional<double> weight,
                bool retain_graph);
  void unscale(LossScale& scale);
  StepResult step(LossScale& scale, const std::function<at::Tensor()>& closure);
  StepResult flush(LossScale& scale);

  // `GradScaler`'s calls, which use none of the options, but do not ignore an open window.
  void plain_unscale(LossScale& scale);
  StepResult plain_step(LossScale& scale);

  /// For a step that exists before its first backward pass: notices a plain `loss.backward()` from
  /// now on, and not only after the first update.
  void observe(const LossScale& scale) {
    gradient_scale_.observe(all_parameters(*optimizer_), scale);
  }
  /// Call before a new loss is scaled: gradients that it will add to get the present scale.
  void follow(LossScale& scale);
  /// Call when the loss scale has been updated, or to drop a failed step.
  void reset();

  [[nodiscard]] Phase phase() const { return phase_; }
  /// Whether the step has used the present loss scale, which must then be updated before the next.
  [[nodiscard]] bool used_scale() const { return phase_ >= Phase::kUnscaled; }
  /// Whether it has met any gradient since `reset`.
  [[nodiscard]] bool scanned() const { return scanned_; }
  /// Whether a CUDA graph holds addresses of this object's memory.
  [[nodiscard]] bool captured() const { return captured_; }
  /// Whether the step was skipped, as far as the host knows without waiting.
  [[nodiscard]] bool known_to_skip() const;
  [[nodiscard]] const Window& window() const { return window_; }

  /// The parameters at the last step, and how often each caused a skip. Waits for the GPU.
  [[nodiscard]] const std::vector<at::Tensor>& parameters() const { return parameters_.tensors(); }
  [[nodiscard]] std::vector<kernels::OverflowCount> overflows() const;
  void forget_overflows();

  [[nodiscard]] StepSchedule& schedule() { return schedule_; }

  // In step_weights.cpp.
  void track_average(double decay);
  /// Gives the parameters their averages. The function that it returns puts the weights back.
  [[nodiscard]] Commit show_average();
  /// `checked` is called once the parameter is known to be fit for a change.
  void change_rows(const at::Tensor& parameter, const std::function<RowChange()>& checked,
                   const char* call);
  /// Throws while the parameters hold their averages.
  void require_own_weights(const char* call) const;

  // In step_ranks.cpp. Without sharded state, `shard` does nothing, and a rank holds whole tensors.
  [[nodiscard]] bool sharded() const { return sharded_; }
  /// Follows any change of the parameters, and cuts down what is whole. Call it before `held`.
  void shard(const char* call);
  /// The tensor that has the parameter's master and average: its shard.
  [[nodiscard]] at::Tensor held(const at::Tensor& parameter) const;
  /// The same part of `values`, which have the parameter's shape and may be a stub.
  [[nodiscard]] at::Tensor held_part(const at::Tensor& parameter, const at::Tensor& values) const;

  /// `scale` is the loss scale's value. Sharded state is stubs or, if copied, gathered by all
  /// ranks.
  [[nodiscard]] StateDict state(double scale, Copy copy, const char* call);
  /// Checks all that `from` has left, and changes nothing. The function that it returns loads it.
  [[nodiscard]] Commit prepare_load(double scale, StateReader& from);
  /// Gives state and masters the form that the next step would, so that memory is freed now.
  void settle(const char* call);
  /// Once the loss scale is loaded too: a loaded window's gradients are multiplied by it.
  void after_load(LossScale& scale);

  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  [[nodiscard]] const StepOptions& options() const { return options_; }
  /// Null without masters.
  [[nodiscard]] Masters* masters() { return masters_ ? &*masters_ : nullptr; }
  [[nodiscard]] std::optional<PrecisionWatch>& precision_watch() { return precision_; }

 private:
  using Mean = distributed::GradientSync::Mean;

  /// How one update treats the gradients.
  struct Settings {
    double divisor =
        1;  ///< Turns a window's sum into its mean. 0: there is nothing to update with.
    Masters* masters = nullptr;
    /// Other ranks hold other parts of the model, and the norm and the skip are decided with them.
    bool across_ranks = false;
    bool in_shards = false;  ///< This rank scans and updates only its shards.
    std::optional<double> max_norm = std::nullopt;
    bool scheduled = false;
    /// A stock optimizer is clipped by LibTorch's own function, to match a hand-written loop.
    bool stock_clipping = false;
    /// For LBFGS, which evaluates the loss itself. It was called once already, and gave
    /// `first_loss`.
    std::function<at::Tensor()> closure = nullptr;
    at::Tensor first_loss = {};
  };

  /// Throws if the gradients are not fit to go on with, and else gives them the present scale.
  void check_gradients(LossScale& scale, bool with_weight, bool adds, const char* call);
  void run_backward(LossScale& scale, const at::Tensor& scaled,
                    const std::vector<at::Tensor>& parameters, bool retain_graph);
  /// Clears the gradients, an open window's too. If there is a `cause`, it warns.
  void drop_gradients(const char* cause);
  Settings sync(const LossScale& scale, bool with_batch, bool to_unscale = false);
  /// Returns false if there is no gradient, and so nothing to decide.
  bool scan_and_decide(ParamTable& table, StepTensors& tensors, LossScale& scale,
                       const Settings& settings, double max_grad_norm = HUGE_VAL);
  void before_unscaling(LossScale& scale, const Settings& settings);
  void unscale_with(LossScale& scale, const Settings& settings);
  StepResult finish(LossScale& scale, Settings settings);
  StepResult update(LossScale& scale, const Settings& settings);
  void update_fused(LossScale& scale, const Settings& settings);
  /// Throws if the options need `AMPOptimizer`'s own calls.
  void require_plain(const char* call) const;
  void give_up();
  void clear_window();
  [[nodiscard]] bool is_lbfgs() const;
  [[nodiscard]] std::uint64_t capture_of(const LossScale& scale) const;

  [[nodiscard]] Commit prepare_average_load(StateReader& from);

  // In step_ranks.cpp.
  void join_ranks(const LossScale& scale, std::shared_ptr<torch::nn::Module> model,
                  const char* call);
  [[nodiscard]] ShardedState sharded_state();
  /// Gathers whatever an earlier wrapper has sharded.
  void unshard_earlier(const char* call);
  [[nodiscard]] std::vector<at::Tensor> held(const std::vector<at::Tensor>& parameters) const;
  /// Gives each shard its part of the parameter's gradient, where that is the whole mean.
  void cut_gradients();
  void drop_shard_gradients() const;
  /// The sums that decide the step: this rank's `own`, or those of all that it concerns.
  ParamTable::Totals with_other_ranks_totals(const ParamTable::Totals& own, c10::Device device,
                                             const Settings& settings);

  // In step_in_backward.cpp.
  void start_updating_in_backward(const LossScale& scale, const char* call);
  [[nodiscard]] BackwardUpdate::Parts parts_with(LossScale& scale);
  void require_no_update_begun(const char* call) const;
  void backward_and_update(LossScale& scale, const at::Tensor& loss, std::optional<double> weight,
                           bool retain_graph);
  StepResult finish_update_in_backward(LossScale& scale);

  // In stock_step.cpp.
  void update_stock(LossScale& scale, const Settings& settings);
  /// Leaves the gradients unscaled and clipped, unless the step is skipped.
  std::optional<kernels::StepDecision> prepare_gradients(LossScale& scale,
                                                         const Settings& settings);
  /// Returns false, with everything as it was, if a later evaluation was not finite.
  bool step_with_closure(LossScale& scale, const Settings& settings, MastersInPlace& masters);

  OptimizerRef optimizer_;
  StepOptions options_;
  Phase phase_ = Phase::kIdle;
  Window window_;
  std::optional<double> divisor_;  ///< Set by `sync`.
  bool with_other_ranks_;
  std::unique_ptr<distributed::GradientSync> sync_;  ///< Null with one data-parallel rank.
  Mean mean_ = Mean::kNone;                          ///< Where that left the last mean.
  bool sharded_ = false;
  std::unique_ptr<BackwardUpdate> in_backward_;  ///< Null without `update_in_backward`.
  std::optional<Masters> masters_;

  ParameterList parameters_;
  // Two tables, so that calling `unscale` on every step does not upload the rows anew each time.
  ParamTable table_, unscale_table_;
  DeviceDecision decision_;
  std::shared_ptr<const Readback> result_;
  bool scanned_ = false;
  bool scanned_by_unscale_ = false;
  bool captured_ = false;
  bool backward_captured_ = false;
  std::uint64_t unscale_capture_ = 0;  ///< The CUDA graph capture that `unscale` was called in.

  StepSchedule schedule_;
  std::optional<WeightAverage> average_;
  int average_scopes_ = 0;

  GradientScale gradient_scale_;
  GradientWatch gradients_;
  std::optional<ModelWatch> model_watch_;
  std::optional<PrecisionWatch> precision_;
};

}  // namespace ampengine::detail
