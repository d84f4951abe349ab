#include "hooks/leaves.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace ampengine::detail {
namespace {

using torch::autograd::ForwardGrad;

/// A tensor has no slot for a user's data, and the slots of its hooks are overwritten by the next
/// hook. But its pointer to forward-mode gradients is set once, and lasts as long as it does. So
/// the attachments are that pointer's deleter.
struct Attachments {
  void operator()(ForwardGrad* /*owned_below*/) const {}

  std::shared_ptr<ForwardGrad> forward_gradients;
  std::vector<std::pair<const std::type_info*, std::shared_ptr<void>>> all = {};
};

/// Null if the tensor has none.
Attachments* attachments_of(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr ? std::get_deleter<Attachments>(meta->fw_grad_) : nullptr;
}

std::shared_ptr<void>* slot_in(const at::Tensor& tensor, const std::type_info& type) {
  Attachments* attachments = attachments_of(tensor);
  if (attachments == nullptr) return nullptr;
  const auto found =
      std::ranges::find_if(attachments->all, [&](const auto& item) { return *item.first == type; });
  return found != attachments->all.end() ? &found->second : nullptr;
}

/// Whether a weak pointer was ever set. Its type differs between versions of LibTorch.
template <class Weak>
bool was_set(const Weak& weak) {
  if constexpr (requires { weak.owner_before(weak); }) {
    return weak.owner_before(Weak()) || Weak().owner_before(weak);
  } else {
    return weak._unsafe_get_target() != nullptr;
  }
}

}  // namespace

void* find_attachment(const at::Tensor& tensor, const std::type_info& type) {
  const std::shared_ptr<void>* slot = slot_in(tensor, type);
  return slot != nullptr ? slot->get() : nullptr;
}

std::shared_ptr<void>& attachment_slot(const at::Tensor& tensor, const std::type_info& type) {
  if (std::shared_ptr<void>* slot = slot_in(tensor, type)) return *slot;
  if (attachments_of(tensor) == nullptr) {
    auto* meta = torch::autograd::impl::materialize_autograd_meta(tensor);
    const std::scoped_lock lock(meta->mutex_);
    const auto inner = meta->fw_grad_ ? meta->fw_grad_ : std::make_shared<ForwardGrad>();
    meta->fw_grad_ = {inner.get(), Attachments{.forward_gradients = inner}};
  }
  return attachments_of(tensor)->all.emplace_back(&type, nullptr).second;
}

bool has_post_accumulate_hook(const at::Tensor& leaf) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  return meta != nullptr && meta->post_acc_grad_hooks_ != nullptr;
}

bool was_in_graph(const at::Tensor& leaf) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  return meta != nullptr && was_set(meta->grad_accumulator_);
}

void set_resized_data(const at::Tensor& leaf, const at::Tensor& values) {
  leaf.set_data(values);
  if (!leaf.is_inference()) torch::autograd::impl::bump_version(leaf);
  if (auto* meta = torch::autograd::impl::get_autograd_meta(leaf)) meta->grad_accumulator_.reset();
}

}  // namespace ampengine::detail
