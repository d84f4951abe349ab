#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ampengine/optim/fused.h"
#include "kernels/backend.h"
#include "optim/entries.h"
#include "runtime/device_memory.h"

namespace ampengine::detail {

using DeviceVerdict = DeviceValue<kernels::Verdict>;

/// The entries of a step that are on one device, and the operations on them.
class DeviceBatch {
 public:
  DeviceBatch() = default;
  DeviceBatch(const DeviceBatch&) = delete;
  DeviceBatch& operator=(const DeviceBatch&) = delete;
  virtual ~DeviceBatch() = default;

  /// The entries must stay alive for the calls below, apart from `blame`.
  virtual void load(const std::vector<const Entry*>& entries,
                    const std::vector<kernels::Hyper>& groups) = 0;

  /// Returns the bytes of one `Partial` over all gradients, on this device or on the CPU.
  virtual const at::Tensor& scan() = 0;
  virtual void multiply(DeviceVerdict& verdict) = 0;
  virtual void update(Algorithm algorithm, DeviceVerdict& verdict) = 0;

  /// Notes which gradients of the last scan caused a skip.
  virtual void assign_blame(DeviceVerdict& verdict) = 0;
  virtual void forget_blame() = 0;
  /// By `Entry::parameter`. Waits for the GPU.
  [[nodiscard]] virtual std::vector<kernels::Blame> blame() const = 0;
};

std::unique_ptr<DeviceBatch> make_kernel_batch(c10::Device device, const kernels::Backend& backend);

/// The twin in plain ATen operators. It decides on the host, so it waits for the device.
std::unique_ptr<DeviceBatch> make_aten_batch();

}  // namespace ampengine::detail
