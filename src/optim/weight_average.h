#pragma once

#include <unordered_map>
#include <vector>

#include "optim/masters.h"
#include "optim/param_table.h"

namespace ampengine::detail {

/// An exponential moving average of an optimizer's weights, or of their masters. A parameter gets
/// one, which starts at its values, when it is first seen to train. `masters` may be null.
class WeightAverage {
 public:
  double decay = 0;

  void start(const std::vector<at::Tensor>& parameters, Masters* masters);
  /// Has a fused update move the averages of its parameters.
  void add_to(StepTensors& tensors, const std::vector<at::Tensor>& parameters);
  /// Moves those of the parameters that are not in `done`, unless the step was skipped.
  void move_others(const std::vector<at::Tensor>& parameters, const StepTensors& done,
                   Masters* masters, const DeviceDecision& decision);

  /// Undefined if the parameter has none.
  [[nodiscard]] at::Tensor of(const at::Tensor& parameter) const;
  /// Takes `values` for its own. Undefined ones drop the parameter's average.
  void set(const at::Tensor& parameter, const at::Tensor& values);

 private:
  struct Entry {
    at::Tensor parameter;  ///< Keeps the address that is the map's key from being reused.
    at::Tensor values;
  };
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace ampengine::detail
