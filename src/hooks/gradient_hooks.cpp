#include "hooks/gradient_hooks.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <vector>

namespace ampengine::detail {
namespace {

using torch::autograd::PostAccumulateGradHook;

/// A tensor has room for one such hook, so this one also runs the hook that it replaced.
struct Listeners final : PostAccumulateGradHook {
  void operator()(const at::Tensor& parameter) override {
    if (replaced) (*replaced)(parameter);
    for (const auto& weak : listeners) {
      if (const auto listener = weak.lock()) (*listener)(parameter);
    }
  }

  std::unique_ptr<PostAccumulateGradHook> replaced;
  std::vector<std::weak_ptr<GradientListener>> listeners;
};

}  // namespace

void listen_for_gradient(const at::Tensor& parameter,
                         const std::shared_ptr<GradientListener>& listener) {
  torch::autograd::impl::materialize_autograd_meta(parameter);
  std::unique_ptr<PostAccumulateGradHook>& hook =
      torch::autograd::impl::post_acc_grad_hooks(parameter);
  if (dynamic_cast<Listeners*>(hook.get()) == nullptr) {
    auto ours = std::make_unique<Listeners>();
    ours->replaced = std::move(hook);
    hook = std::move(ours);
  }
  auto& listeners = dynamic_cast<Listeners&>(*hook).listeners;
  std::erase_if(listeners, [](const auto& weak) { return weak.expired(); });
  listeners.push_back(listener);
}

}  // namespace ampengine::detail
