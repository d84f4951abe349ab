#include "hooks/saved_tensors.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <torch/csrc/autograd/function.h>

#include "hooks/engine.h"
#include "runtime/streams.h"

namespace ampengine::detail {
namespace {

thread_local const SavedTensorHooksScope* innermost = nullptr;

class KeepOnDevice final : public SavedTensorHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override { tensor_ = tensor.tensor_data(); }
  at::Tensor call_unpack_hook() override { return tensor_; }

 private:
  at::Tensor tensor_;
};

/// Both copies are queued on the device's current stream, and the host waits for neither. They move
/// the tensor's whole span of memory, so that it comes back with its strides: other strides could
/// lead a replay to other operators.
class OffloadToHost final : public SavedTensorHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    const bool plain = tensor.is_cuda() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
                       !tensor.is_quantized() && !tensor.is_conj() && !tensor.is_neg() &&
                       !tensor._is_zerotensor() && tensor.numel() > 0;
    if (!plain) {
      kept_ = tensor.tensor_data();
      return;
    }
    device_ = tensor.device();
    sizes_ = tensor.sizes();
    strides_ = tensor.strides();
    std::int64_t span = 1;
    for (std::size_t i = 0; i < sizes_.size(); ++i) span += (sizes_[i] - 1) * strides_[i];
    const c10::DeviceGuard guard(device_);
    kept_ = at::empty({span}, at::TensorOptions(tensor.dtype()).pinned_memory(true));
    kept_.copy_(tensor.tensor_data().as_strided({span}, {1}), /*non_blocking=*/true);
    copied_.emplace(device_.type()).record(stream_of(device_));
  }

  at::Tensor call_unpack_hook() override {
    if (!copied_) return kept_;
    copied_->block(stream_of(device_));
    return kept_.to(device_, kept_.scalar_type(), /*non_blocking=*/true)
        .as_strided(sizes_, strides_);
  }

 private:
  at::Tensor kept_;
  c10::Device device_ = c10::kCPU;
  at::DimVector sizes_;
  at::DimVector strides_;
  std::optional<c10::Event> copied_;
};

}  // namespace

SavedTensorHooksScope::SavedTensorHooksScope(
    std::function<std::unique_ptr<SavedTensorHooks>()> make)
    : make_(std::move(make)), node_(torch::autograd::get_current_node().get()), outer_(innermost) {
  install_engine();
  innermost = this;
}

SavedTensorHooksScope::~SavedTensorHooksScope() { innermost = outer_; }

std::unique_ptr<SavedTensorHooks> SavedTensorHooksScope::next() {
  // A backward pass started inside a scope runs on this thread or another, depending on the device
  // and on who started it. What it saves is therefore never ours.
  if (innermost == nullptr || innermost->node_ != torch::autograd::get_current_node().get()) {
    return nullptr;
  }
  return innermost->make_();
}

std::unique_ptr<SavedTensorHooks> make_plain_hooks(bool offload) {
  if (offload) return std::make_unique<OffloadToHost>();
  return std::make_unique<KeepOnDevice>();
}

}  // namespace ampengine::detail
