#include "hooks/leaves.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace ampengine::detail {
namespace {

using torch::autograd::AutogradMeta;
using Attachments = std::vector<std::pair<const std::type_info*, std::shared_ptr<void>>>;

/// A tensor has no slot for a user's data. But a `shared_ptr`, even a null one, can carry some in
/// its deleter, and the tensor has two such pointers. `detach_` overwrites the one to its
/// forward-mode gradients, and its first C++ hook the one to its hooks. So both carry the
/// attachments, and each restores the other.
struct Carrier {
  void operator()(const void* /*held_below*/) const {}

  std::shared_ptr<void> replaced;
  std::shared_ptr<Attachments> attachments;
};

void carry_in_both(AutogradMeta& meta, const std::shared_ptr<Attachments>& attachments) {
  const auto carry = [&](auto& pointer) {
    if (std::get_deleter<Carrier>(pointer) == nullptr)
      pointer = {pointer.get(), Carrier{.replaced = pointer, .attachments = attachments}};
  };
  const std::scoped_lock lock(meta.mutex_);
  carry(meta.fw_grad_);
  carry(meta.cpp_hooks_list_);
}

/// Null if the tensor has none.
Attachments* attachments_of(const at::Tensor& tensor) {
  AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (meta == nullptr) return nullptr;
  const auto* first = std::get_deleter<Carrier>(meta->fw_grad_);
  const auto* second = std::get_deleter<Carrier>(meta->cpp_hooks_list_);
  const Carrier* either = first != nullptr ? first : second;
  if (either == nullptr) return nullptr;
  if (first == nullptr || second == nullptr) carry_in_both(*meta, either->attachments);
  return either->attachments.get();
}

std::shared_ptr<void>* slot_in(const at::Tensor& tensor, const std::type_info& type) {
  Attachments* attachments = attachments_of(tensor);
  if (attachments == nullptr) return nullptr;
  const auto found =
      std::ranges::find_if(*attachments, [&](const auto& item) { return *item.first == type; });
  return found != attachments->end() ? &found->second : nullptr;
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
    carry_in_both(*torch::autograd::impl::materialize_autograd_meta(tensor),
                  std::make_shared<Attachments>());
  }
  return attachments_of(tensor)->emplace_back(&type, nullptr).second;
}

bool has_post_accumulate_hook(const at::Tensor& leaf) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  return meta != nullptr && meta->post_acc_grad_hooks_ != nullptr;
}

bool was_in_graph(const at::Tensor& leaf) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(leaf);
  return meta != nullptr && was_set(meta->grad_accumulator_);
}

void swap_data(const at::Tensor& leaf, const at::Tensor& values) {
  auto& node = torch::autograd::impl::materialize_autograd_meta(leaf)->grad_accumulator_;
  const auto earlier = node;
  leaf.set_data(values);
  node = earlier;
}

void set_resized_data(const at::Tensor& leaf, const at::Tensor& values) {
  leaf.set_data(values);
  if (!leaf.is_inference()) torch::autograd::impl::bump_version(leaf);
  if (auto* meta = torch::autograd::impl::get_autograd_meta(leaf)) meta->grad_accumulator_.reset();
}

}  // namespace ampengine::detail
