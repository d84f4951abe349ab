#pragma once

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

using DeviceDecision = DeviceValue<kernels::StepDecision>;

/// Describes the parameters of a step to the kernels, in one table on each device, and launches the
/// passes over them. Only what has changed since the last step is sent to a GPU again.
class ParamTable {
 public:
  ParamTable();
  ~ParamTable();
  ParamTable(const ParamTable&) = delete;
  ParamTable& operator=(const ParamTable&) = delete;

  /// `tensors` must stay alive for the calls that launch passes.
  void load(const StepTensors& tensors);

  /// Where to decide whether to skip and clip: the first GPU with kernels, or else the CPU.
  [[nodiscard]] c10::Device decision_device() const;

  /// Vectors of bytes, each with one or more `kernels::Sums`, on any devices.
  using Totals = c10::SmallVector<at::Tensor, 8>;
  /// The sums over each device's gradients. The next scan overwrites them.
  [[nodiscard]] Totals scan();
  /// Decides on `device`, where the pointers in `inputs` must be.
  void decide(const Totals& totals, kernels::DecisionInputs inputs, c10::Device device);
  void scan_and_decide(const kernels::DecisionInputs& inputs, c10::Device device) {
    decide(scan(), inputs, device);
  }
  /// Notes which gradients of that scan caused a skip.
  void count_overflows(DeviceDecision& decision);
  /// Multiplies the gradients by the decision's `grad_factor`, in place.
  void multiply(DeviceDecision& decision);
  /// Runs each rule's passes, which apply that factor themselves. `shards`: the ranks that have the
  /// other shards of these parameters, and make this call too.
  void update(DeviceDecision& decision, distributed::Group* shards = nullptr);

  /// Adds the overflow counts to `sum`, indexed by `ParamTensors::parameter`. Waits for the GPU.
  void add_overflows(std::vector<kernels::OverflowCount>& sum) const;
  void forget_overflows();

 private:
  struct OnDevice;
  OnDevice& part_for(c10::Device device);

  std::vector<std::unique_ptr<OnDevice>> parts_;
  std::vector<OnDevice*> active_;  ///< Those that have a parameter in this step.
  std::optional<DeviceBuffer> totals_;
};

}  // namespace ampengine::detail
