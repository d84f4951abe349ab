#include <c10/core/DeviceGuard.h>

#include "kernels/chunk_plan.h"
#include "optim/device_batch.h"
#include "optim/muon.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

kernels::Slot slot_of(const Entry& entry) {
  // Asking for a mutable pointer counts as a write. Callers that multiply have called
  // `own_gradients`.
  kernels::Slot slot{.grad = const_cast<void*>(entry.grad.const_data_ptr()),
                     .size = entry.grad.numel(),
                     .parameter = static_cast<std::int64_t>(entry.parameter),
                     .norm_share = entry.norm_share,
                     .group = entry.group,
                     .dtype = dtype_of(entry.grad)};
  if (entry.weight.defined()) {
    slot.weight = entry.weight.mutable_data_ptr();
    slot.weight_dtype = dtype_of(entry.weight);
    slot.method = entry.method;
    const auto point = []<class T>(T*& pointer, const at::Tensor& tensor) {
      if (tensor.defined()) pointer = static_cast<T*>(tensor.mutable_data_ptr());
    };
    point(slot.master, entry.master);
    point(slot.remainder, entry.remainder);
    point(slot.exp_avg, entry.exp_avg);
    point(slot.exp_avg_sq, entry.exp_avg_sq);
    point(slot.scales, entry.scales);
    point(slot.direction, entry.direction);
    point(slot.step, entry.step);
    if (entry.method == kernels::Method::kMuon) slot.lr_scale = muon_lr_scale(entry);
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
    muon_entries_.clear();
    bool any_full = false;
    bool any_compact = false;
    for (const Entry* entry : entries) {
      slots_.push_back(slot_of(*entry));
      any_full = any_full || entry->method == kernels::Method::kAdam;
      any_compact = any_compact || entry->method == kernels::Method::kCompactAdam;
      if (entry->method == kernels::Method::kMuon) muon_entries_.push_back(entry);
    }
    kernels::plan_chunks(slots_, chunk_slots_);
    batch_ = {.slots = slot_table_.upload(slots_),
              .chunk_slots = chunk_table_.upload(chunk_slots_),
              .groups = group_table_.upload(groups),
              .factors = factors_.reserve<kernels::SlotFactors>(slots_.size()),
              .partials = partials_.reserve<kernels::Partial>(chunk_slots_.size()),
              .total = total_.reserve<kernels::Partial>(1),
              .slot_count = std::ssize(slots_),
              .chunk_count = std::ssize(chunk_slots_),
              .any_full = any_full,
              .any_compact = any_compact};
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
    const kernels::Verdict* own = local(verdict);
    kernels::Stream stream = current_stream(device_);
    if (algorithm == Algorithm::kLamb) return backend_->lamb(batch_, own, stream);
    backend_->adam(batch_, own, stream);
    // A GPU also forms the products in a skipped step, so that the host need not wait to know.
    if (muon_entries_.empty() || (device_.is_cpu() && own->skip)) return;
    backend_->muon_momentum(batch_, own, stream);
    orthogonalise(muon_entries_);
    backend_->muon_apply(batch_, own, stream);
  }

  void assign_blame(DeviceVerdict& verdict) override {
    const c10::DeviceGuard guard(device_);
    const std::int64_t bytes = (slots_.back().parameter + 1) * std::int64_t{sizeof(kernels::Blame)};
    if (blame_.empty() || blame_.back().numel() < bytes) {
      const at::Tensor larger = allocate_bytes(static_cast<std::size_t>(bytes), device_).zero_();
      if (!blame_.empty()) larger.narrow(0, 0, blame_.back().numel()).copy_(blame_.back());
      blame_.push_back(larger);
    }
    batch_.blame = static_cast<kernels::Blame*>(blame_.back().mutable_data_ptr());
    backend_->blame(batch_, local(verdict), current_stream(device_));
  }

  void forget_blame() override {
    if (!blame_.empty()) blame_.back().zero_();
  }

  [[nodiscard]] std::vector<kernels::Blame> blame() const override {
    if (blame_.empty()) return {};
    const at::Tensor bytes = blame_.back().cpu();
    const auto* first = static_cast<const kernels::Blame*>(bytes.const_data_ptr());
    const std::size_t count = bytes.nbytes() / sizeof(kernels::Blame);
    return {first, first + count};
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
  std::vector<const Entry*> muon_entries_;
  std::vector<std::int32_t> chunk_slots_;
  std::vector<at::Tensor> blame_;  ///< The last is in use. A CUDA graph may write to the others.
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
