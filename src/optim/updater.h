#pragma once

#include <functional>
#include <memory>

#include "optim/gather_for_update.h"
#include "optim/param_table.h"

namespace ampengine::detail {

bool is_lbfgs(const torch::optim::Optimizer& optimizer);

/// Scans a store's gradients, decides on the device whether to skip and how far to clip, and
/// applies the optimizer.
class Updater {
 public:
  /// For LBFGS, which evaluates the loss itself. `evaluate` was called once already.
  struct Closure {
    std::function<at::Tensor()> evaluate;
    at::Tensor first_loss;
  };

  /// `clips_as_libtorch`: a stock optimizer's gradients go through LibTorch's own function, to
  /// match a hand-written loop bit for bit.
  explicit Updater(ParamStore& store, bool clips_as_libtorch = false)
      : store_(&store), clips_as_libtorch_(clips_as_libtorch) {}

  /// Scans and decides, and takes a loss scale off in place. Returns false if there is no gradient.
  bool check(const DecisionOptions& options);
  /// Returns the decision, or null without a gradient or a scaler. Only a fused optimizer takes
  /// gradients that are still `scaled`.
  std::shared_ptr<const Readback> update(const DecisionOptions& options,
                                         const Closure& closure = {});

  /// A fused optimizer applies the decision's factor as it loads each gradient, and the host never
  /// learns what was decided. Returns which parameters had a gradient, or nothing if none had.
  static std::vector<bool> update_fused(ParamStore& store, std::span<const FusedGroup> groups,
                                        const DecisionOptions& options, ParamTable& table);

 private:
  /// Returns false if there is no gradient. `multiplies`: by the decision's factor, in place.
  bool scan_gradients(ParamTable& table, const DecisionOptions& options, bool multiplies);

  // For optimizers that are not ours, in stock_updater.cpp. The host waits for the decision.
  std::shared_ptr<const Readback> update_stock(const DecisionOptions& options,
                                               const Closure& closure);
  std::shared_ptr<const Readback> clip_for_stock(const DecisionOptions& options);

  ParamStore* store_;
  bool clips_as_libtorch_;
  // Two tables, so that a check before every update does not upload the rows anew each time.
  ParamTable table_, check_table_;
};

}  // namespace ampengine::detail
