#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/backend.h"
#include "optim/param_tensors.h"
#include "runtime/device_memory.h"

namespace ampengine::distributed {
class Group;
}

namespace ampengine::detail {

class StepSchedule;

/// Vectors of bytes, each with one or more `kernels::Sums`, on any devices.
using Totals = c10::SmallVector<at::Tensor, 8>;

/// What a decision depends on besides the gradients. See `kernels::DecisionInputs`.
struct DecisionOptions {
  DeviceValue<kernels::LossScaleState>* scaler = nullptr;
  DeviceValue<float>* noted = nullptr;
  kernels::Purpose purpose = kernels::Purpose::kUpdate;
  bool scaled = false;
  double max_norm = HUGE_VAL;
  StepSchedule* schedule = nullptr;
  bool keep_position = false;

  /// The ranks that have the other shards of these parameters, and make the same calls.
  distributed::Group* shards = nullptr;
  /// The parameters, if other ranks hold other parts of their model.
  const std::vector<at::Tensor>* spread = nullptr;
  /// With shards or a split model, this turns this rank's sums into those of all the ranks
  /// concerned.
  std::function<Totals(const Totals& own, c10::Device device)> with_other_ranks = nullptr;
};

/// Describes the parameters of a step to the kernels, in one table on each device, and launches the
/// passes over them. Only what has changed since the last step is sent to a GPU again.
class ParamTable {
 public:
  ParamTable();
  ~ParamTable();
  ParamTable(const ParamTable&) = delete;
  ParamTable& operator=(const ParamTable&) = delete;

  /// One read of the gradients gives their norm and any overflow. From those the device decides
  /// whether to skip, and on one factor that unscales and clips. Returns false if there is no
  /// gradient, and so nothing to decide.
  bool scan_and_decide(StepTensors& tensors, const DecisionOptions& options);
  /// Sets the factor on the gradients without a scan, where the host knows it already.
  void load(const StepTensors& tensors, double factor);
  /// Decides on sums that other tables have scanned.
  void decide(const Totals& totals, const DecisionOptions& options,
              double max_grad_norm = HUGE_VAL);

  // These two follow one of the first two calls, with the same `tensors`.
  /// Multiplies the gradients by the factor, in place.
  void multiply(const StepTensors& tensors);
  /// Runs each rule's passes, which apply the factor themselves.
  void update(const StepTensors& tensors, distributed::Group* shards);

  [[nodiscard]] std::shared_ptr<const Readback> read_decision() const;
  /// The decision's `found_inf`, as one byte on its device.
  [[nodiscard]] at::Tensor skipped() const;
  /// The sums over each device's gradients at the last scan. The next one overwrites them.
  [[nodiscard]] Totals totals() const;

 private:
  struct OnDevice;
  OnDevice& part_for(c10::Device device);
  void load_rows(const StepTensors& tensors);
  /// The first GPU with kernels, or else the CPU.
  [[nodiscard]] c10::Device decision_device() const;

  std::vector<std::unique_ptr<OnDevice>> parts_;
  std::vector<OnDevice*> active_;  ///< The devices that have a parameter in this step.
  std::optional<DeviceBuffer> totals_;
  DeviceValue<kernels::StepDecision> decision_;
  std::optional<double> known_factor_;  ///< If `load` has written the decision.
};

}  // namespace ampengine::detail
