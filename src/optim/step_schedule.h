#pragma once

#include <optional>

#include "ampengine/optim/schedule.h"
#include "kernels/decide.h"
#include "optim/state_reader.h"
#include "runtime/device_memory.h"

namespace ampengine::detail {

/// A step's learning-rate schedule and its position. They lie on the device that decides the step,
/// so that a CUDA graph follows their changes. Until one is set, the factor is 1.
class StepSchedule {
 public:
  void set(const Schedule& schedule, std::optional<std::int64_t> position);
  [[nodiscard]] bool is_set() const { return on_host_.has_value(); }
  /// That of the next update. Waits for the GPU.
  [[nodiscard]] double factor() const;
  /// Has a decision on `device` read the factor, and advance the position.
  void add_to(kernels::DecisionInputs& inputs, c10::Device device);
  /// For an update that was decided on, and then failed.
  void step_back() { position_.write(position_.read() - 1); }

  void save(Copy copy, StateDict& to) const;
  [[nodiscard]] Commit prepare_load(StateReader& from);

 private:
  [[nodiscard]] at::Tensor factors() const;
  void upload();

  std::optional<kernels::ScheduleOptions> on_host_;
  std::shared_ptr<const std::vector<double>> factors_;  ///< `on_host_` points into it.
  DeviceValue<kernels::ScheduleOptions> options_;
  at::Tensor factors_on_device_;
  DeviceValue<std::int64_t> position_;
};

}  // namespace ampengine::detail
