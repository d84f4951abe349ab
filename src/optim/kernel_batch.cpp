#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "kernels/chunk_plan.h"
#include "optim/device_batch.h"
#include "optim/devices.h"

namespace ampengine::detail {
namespace {

kernels::Slot slot_of(const Entry& entry) {
  kernels::Slot slot{.grad = entry.grad.mutable_data_ptr(),
                     .size = entry.grad.numel(),
                     .norm_share = entry.norm_share,
                     .group = entry.group,
                     .dtype = dtype_of(entry.grad)};
  if (entry.weight.defined()) {
    slot.weight = entry.weight.mutable_data_ptr();
    slot.weight_dtype = dtype_of(entry.weight);
    if (entry.master.defined()) slot.master = entry.master.mutable_data_ptr<float>();
    slot.exp_avg = entry.exp_avg.mutable_data_ptr();
    slot.exp_avg_sq = entry.exp_avg_sq.mutable_data_ptr();
    slot.step = static_cast<std::int64_t*>(entry.step.mutable_data_ptr());
  }
  return slot;
}

class KernelBatch final : public DeviceBatch {
 public:
  KernelBatch(c10::Device device, const kernels::Backend& backend)
      : device_(device), backend_(&backend) {}

  void load(const std::vector<const Entry*>& entries,
            const std::vector<kernels::Hyper>& groups) override {
    slots_.clear();
    parameters_.clear();
    for (const Entry* entry : entries) {
      slots_.push_back(slot_of(*entry));
      parameters_.push_back(entry->parameter);
    }
    kernels::plan_chunks(slots_, chunk_slots_);
    batch_ = {.slots = slot_table_.upload(slots_),
              .chunk_slots = chunk_table_.upload(chunk_slots_),
              .groups = group_table_.upload(groups),
              .factors = factors_.reserve<kernels::SlotFactors>(slots_.size()),
              .partials = partials_.reserve<kernels::Partial>(chunk_slots_.size()),
              .total = total_.reserve<kernels::Partial>(1),
              .slot_count = std::ssize(slots_),
              .chunk_count = std::ssize(chunk_slots_)};
  }

  const at::Tensor& scan() override {
    const c10::DeviceGuard guard(device_);
    backend_->scan(batch_, current_stream(device_));
    return total_.bytes();
  }

  void multiply(DeviceVerdict& verdict) override {
    const c10::DeviceGuard guard(device_);
    backend_->multiply(batch_, local(verdict), current_stream(device_));
  }

  void update(Algorithm algorithm, DeviceVerdict& verdict) override {
    const c10::DeviceGuard guard(device_);
    if (algorithm == Algorithm::kLamb) {
      backend_->lamb(batch_, local(verdict), current_stream(device_));
    } else {
      backend_->adam(batch_, local(verdict), current_stream(device_));
    }
  }

  [[nodiscard]] std::vector<std::size_t> overflowed(double inv_scale) const override {
    const at::Tensor bytes = partials_.bytes().cpu();
    const auto* partials = static_cast<const kernels::Partial*>(bytes.const_data_ptr());
    std::vector<std::size_t> found;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const kernels::Partial* first = partials + slots_[i].first_chunk;
      if (std::any_of(first, first + kernels::chunks_in(slots_[i].size), [&](const auto& partial) {
            return kernels::overflows(partial, inv_scale);
          })) {
        found.push_back(parameters_[i]);
      }
    }
    return found;
  }

 private:
  /// The verdict, or a copy of it where it was reached on another device.
  const kernels::Verdict* local(DeviceVerdict& verdict) {
    if (verdict.device() == device_) return verdict.on(device_);
    const auto* copy = verdict_.reserve<kernels::Verdict>(1);
    verdict_.bytes().copy_(verdict.bytes());
    return copy;
  }

  c10::Device device_;
  const kernels::Backend* backend_;
  std::vector<kernels::Slot> slots_;
  std::vector<std::int32_t> chunk_slots_;
  std::vector<std::size_t> parameters_;
  DeviceBuffer slot_table_{device_};
  DeviceBuffer chunk_table_{device_};
  DeviceBuffer group_table_{device_};
  DeviceBuffer factors_{device_};
  DeviceBuffer partials_{device_};
  DeviceBuffer total_{device_};
  DeviceBuffer verdict_{device_};
  kernels::Batch batch_;
};

}  // namespace

std::unique_ptr<DeviceBatch> make_kernel_batch(c10::Device device,
                                               const kernels::Backend& backend) {
  return std::make_unique<KernelBatch>(device, backend);
}

}  // namespace ampengine::detail
