#include "hooks/leaves.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <vector>

namespace ampengine::detail {
namespace {

using torch::autograd::PostAccumulateGradHook;

/// The attachments lie in the tensor's one place for a post-accumulate hook, so this also runs the
/// hook that it replaced.
struct Attachments final : PostAccumulateGradHook {
  void operator()(const at::Tensor& leaf) override {
    if (replaced) (*replaced)(leaf);
  }

  std::unique_ptr<PostAccumulateGradHook> replaced;
  std::vector<std::pair<const std::type_info*, std::shared_ptr<void>>> all;
};

/// Null if the tensor has no hook.
PostAccumulateGradHook* hook_of(const at::Tensor& tensor) {
  if (torch::autograd::impl::get_autograd_meta(tensor) == nullptr) return nullptr;
  return torch::autograd::impl::post_acc_grad_hooks(tensor).get();
}

std::shared_ptr<void>* slot_in(const at::Tensor& tensor, const std::type_info& type) {
  auto* attachments = dynamic_cast<Attachments*>(hook_of(tensor));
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
  torch::autograd::impl::materialize_autograd_meta(tensor);
  std::unique_ptr<PostAccumulateGradHook>& hook =
      torch::autograd::impl::post_acc_grad_hooks(tensor);
  if (dynamic_cast<Attachments*>(hook.get()) == nullptr) {
    auto ours = std::make_unique<Attachments>();
    ours->replaced = std::move(hook);
    hook = std::move(ours);
  }
  return dynamic_cast<Attachments&>(*hook).all.emplace_back(&type, nullptr).second;
}

bool has_post_accumulate_hook(const at::Tensor& leaf) {
  const PostAccumulateGradHook* hook = hook_of(leaf);
  const auto* ours = dynamic_cast<const Attachments*>(hook);
  return ours != nullptr ? ours->replaced != nullptr : hook != nullptr;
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
