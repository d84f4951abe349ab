#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "ampengine/amp/grad_scaler.h"
#include "ampengine/detail/cxx20.h"
#include "ampengine/diagnostics/precision_report.h"
#include "ampengine/distributed/replicas.h"
#include "ampengine/optim/config.h"
#include "ampengine/optim/optimizer_ref.h"
#include "ampengine/optim/schedule.h"

namespace ampengine {
class AMPOptimizer;
namespace detail {
class AMPOptimizerImpl;
AMPOptimizerImpl& impl_of(const AMPOptimizer& optimizer);
}  // namespace detail

struct AMPOptions {
  /// Clips the joint L2 norm of the optimizer's gradients. Unset: no clipping.
  std::optional<double> max_norm = std::nullopt;
  /// Gradient accumulation: every n-th `step()` updates, as if its n batches were one batch.
  std::int64_t accumulation_steps = 1;
  GradScalerOptions scaler = {};
  /// For `initialize` with AMP off: on the CPU, matmuls use ampengine's kernel where it is
  /// the faster one. Results then differ from LibTorch's by rounding. In 16 bits it is always used.
  bool fast_cpu_matmul = false;
  DataParallelOptions data_parallel = {};
  /// For `initialize`. `kInt8`: on the CPU, linear layers multiply in 8 bits, forward and backward.
  std::optional<c10::ScalarType> matmul_dtype = std::nullopt;
};

/// Wraps any LibTorch optimizer with loss scaling, skipping, clipping and a schedule. Copies share
/// one state. An optimizer passed by reference must outlive it. A parameter that a group lists
/// twice, as `parameters()` does with a tied weight, is kept in the group only once.
class AMPOptimizer {
 public:
  /// `model`, if given, lets messages name parameters and buffers, and is broadcast with the
  /// optimizer's parameters. After `init_distributed`, every rank must construct it and call each
  /// update's `step` or `flush`.
  explicit AMPOptimizer(detail::OptimizerRef optimizer,
                        std::optional<c10::ScalarType> dtype = c10::kHalf,
                        const AMPOptions& options = {},
                        std::shared_ptr<torch::nn::Module> model = nullptr);

  /// In the middle of an accumulation window it keeps the window's gradients.
  void zero_grad(bool set_to_none = true);
  /// Use this in place of `loss.backward()`: afterwards no `.grad` has a loss scale. After an
  /// update's last batch, the parameters hold the mean over its batches and over the ranks.
  void backward(const at::Tensor& loss);
  /// For a loss that is the mean over `weight` tokens or samples. The next update then uses the
  /// mean over all the tokens or samples since the last update, not the mean over batches.
  void backward(const at::Tensor& loss, double weight);
  /// `retain_graph` keeps the graph for another backward pass. Alone it must be exactly a `bool`:
  /// any other number is a weight.
  template <std::same_as<bool> Bool>
  void backward(const at::Tensor& loss, Bool retain_graph) {
    run_backward(loss, std::nullopt, retain_graph);
  }
  void backward(const at::Tensor& loss, double weight, bool retain_graph);
  /// Completes the mean over the ranks where `backward` could not, and ends the update's batches.
  void unscale_();
  /// Checks, clips and updates, then chooses the next scale.
  StepResult step();
  /// The closure calls `backward` and returns the loss. LBFGS may call it many times.
  StepResult step(const std::function<at::Tensor()>& closure);
  /// Updates now with the batches accumulated so far. With none, it does nothing.
  StepResult flush();

  /// Multiplies every group's learning rate by the schedule's factor. The position advances with
  /// each update taken; it starts at 0, and stays where it is unless `position` is given.
  void set_schedule(const Schedule& schedule, std::optional<std::int64_t> position = std::nullopt);
  /// The learning rate of a group's next update, schedule included. Waits for the GPU.
  [[nodiscard]] double learning_rate(std::size_t group = 0) const;
  /// Sets the base rate, which a schedule multiplies, of all groups or of one.
  void set_learning_rate(double lr);
  void set_learning_rate(double lr, std::size_t group);

  /// These two change the size of one of the optimizer's parameters, in its first dimension. It
  /// stays the same tensor, and its state, master and average follow. Call them between updates.
  /// `rows` is a mask, or int64 indices, which may repeat.
  void keep_rows(const at::Tensor& parameter, const at::Tensor& rows);
  /// The new rows have zero moments.
  void append_rows(const at::Tensor& parameter, const at::Tensor& values);

  /// Keeps an fp32 average that starts at the weights: a = decay a + (1 - decay) w after each
  /// update taken. A later call changes only the decay. `AverageScope` gives it to the model.
  void track_average(double decay);

  /// A copy of the optimizer's state and options, the scaler ("grad_scaler."), the schedule,
  /// masters, the weight average and an open accumulation window.
  [[nodiscard]] StateDict state_dict() const;
  /// Checks everything before it changes anything. Scaler and schedule may be absent.
  void load_state_dict(const StateDict& state);

  /// These two wait for the GPU. `last_overflow` names the parameters whose gradients overflowed on
  /// this rank in the last skipped step.
  [[nodiscard]] std::int64_t skipped_steps() const;
  [[nodiscard]] std::vector<std::string> last_overflow() const;
  /// Samples all gradients at the next update, and then every `interval` updates, for the report.
  void watch_precision(std::int64_t interval = 100);
  [[nodiscard]] PrecisionReport precision_report() const;

  [[nodiscard]] GradScaler& scaler() const;
  /// The wrapped optimizer, as LibTorch's schedulers need it.
  [[nodiscard]] torch::optim::Optimizer& inner() const;

 protected:
  explicit AMPOptimizer(std::shared_ptr<detail::AMPOptimizerImpl> impl) : impl_(std::move(impl)) {}

 private:
  friend detail::AMPOptimizerImpl& detail::impl_of(const AMPOptimizer& optimizer);
  void run_backward(const at::Tensor& loss, std::optional<double> weight, bool retain_graph);

  std::shared_ptr<detail::AMPOptimizerImpl> impl_;
};

/// Inside this scope, the optimizer's parameters hold their averages, to evaluate or to
/// `save_weights`. Afterwards they and the model's buffers are as they were.
class AverageScope {
 public:
  explicit AverageScope(const AMPOptimizer& optimizer);
  ~AverageScope();
  AverageScope(const AverageScope&) = delete;
  AverageScope& operator=(const AverageScope&) = delete;

 private:
  AMPOptimizer optimizer_;
  std::function<void()> put_back_;
};

void add_param_group(const AMPOptimizer& optimizer, const ParamGroup& group);

}  // namespace ampengine
