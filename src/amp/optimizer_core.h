#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "amp/buffer_watch.h"
#include "amp/scaler.h"
#include "ampengine/amp/amp_optimizer.h"
#include "distributed/gradient_sync.h"
#include "optim/masters.h"
#include "step/gradient_watch.h"
#include "step/precision_watch.h"
#include "step/window.h"

namespace ampengine::detail {

/// The state behind `AMPOptimizer` and `NaiveAMPOptimizer`, and the order of their calls.
class OptimizerCore {
 public:
  struct Settings {
    const char* call;  ///< For messages.
    std::optional<c10::ScalarType> dtype;
    AMPOptions options;
    bool with_masters = false;
    bool log_scale = false;
  };

  OptimizerCore(OptimizerRef optimizer, const Settings& settings,
                std::shared_ptr<torch::nn::Module> model);

  void zero_grad(bool set_to_none);
  void backward(const at::Tensor& loss, std::optional<double> weight);
  void unscale();
  /// `closure` may be empty.
  StepResult step(const std::function<at::Tensor()>& closure);
  StepResult flush();

  void attach(const kernels::ScheduleOptions& rule, std::optional<std::int64_t> position);
  [[nodiscard]] double schedule_factor() const;
  [[nodiscard]] bool has_schedule() const { return has_schedule_; }

  [[nodiscard]] StateDict state(Copy copy, const char* call);
  /// Checks `from` and changes nothing. The function that it returns loads it.
  [[nodiscard]] Commit prepare_load(StateReader& from);

  [[nodiscard]] std::int64_t skipped_steps() const;
  [[nodiscard]] std::vector<std::string> last_overflow() const;
  void watch_precision(std::int64_t interval);
  [[nodiscard]] PrecisionReport precision_report() const;

  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  [[nodiscard]] GradScaler& scaler() { return scaler_; }
  /// Null without masters.
  [[nodiscard]] Masters* masters() { return masters_ ? &*masters_ : nullptr; }

 private:
  [[nodiscard]] Scaler& engine() const { return engine_of(scaler_); }
  [[nodiscard]] bool is_lbfgs() const;
  void clear_window();
  /// Completes the gradients, once an update, and returns the settings for them. A divisor of 0
  /// means that there is nothing to update with.
  StepSettings begin_update(bool with_batch);
  StepResult update(StepSettings settings);

  OptimizerRef optimizer_;
  GradScaler scaler_;
  std::optional<double> max_norm_;
  std::optional<c10::ScalarType> dtype_;
  Window window_;
  std::optional<Masters> masters_;
  AttachedSchedule schedule_;
  bool has_schedule_ = false;
  GradientWatch gradients_;
  std::unique_ptr<BufferWatch> buffers_;
  std::unique_ptr<PrecisionWatch> precision_;
  std::shared_ptr<torch::nn::Module> model_;  ///< May be null.
  bool with_other_ranks_;
  std::unique_ptr<distributed::GradientSync> sync_;  ///< Null with one DATA rank.
  std::optional<double> divisor_;                    ///< Set by `begin_update`.
};

}  // namespace ampengine::detail
