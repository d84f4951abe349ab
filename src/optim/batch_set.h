#pragma once

#include <memory>
#include <vector>

#include "optim/device_batch.h"

namespace ampengine::detail {

/// The entries of a step across all their devices. Its tables are reused from step to step.
class BatchSet {
 public:
  /// `entries` must stay alive for the calls below, apart from `blame`.
  void load(const Entries& entries);

  /// Where the decision is best made: the first GPU with kernels, or else the CPU.
  [[nodiscard]] c10::Device home() const;

  /// Scans the gradients and decides, on `home`, where the decision's pointers must be.
  /// `across_ranks`: from all ranks' scans, for which the host waits.
  void decide(kernels::Decision decision, c10::Device home, bool across_ranks = false);

  void multiply(DeviceVerdict& verdict);
  void update(Algorithm algorithm, DeviceVerdict& verdict);
  void assign_blame(DeviceVerdict& verdict);
  void forget_blame();
  /// Adds to a list by `Entry::parameter`. Waits for the GPU.
  void add_blame(std::vector<kernels::Blame>& sum) const;

 private:
  struct Part {
    c10::Device device;
    const kernels::Backend* backend;
    std::unique_ptr<DeviceBatch> batch;
    std::vector<const Entry*> entries;
  };
  Part& part_for(c10::Device device);

  std::vector<std::unique_ptr<Part>> parts_;
  std::vector<Part*> active_;
  std::optional<DeviceBuffer> totals_;
};

/// The back end for the scalar kernels on a device that `BatchSet::home` gave. It is never null.
const kernels::Backend& scalar_backend(c10::Device home);

}  // namespace ampengine::detail
