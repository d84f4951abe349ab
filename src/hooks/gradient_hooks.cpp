#include "hooks/gradient_hooks.h"

#include <ATen/ops/alias.h>
#include <ATen/ops/empty.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/functions/tensor.h>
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

using torch::autograd::Edge;
using torch::autograd::Node;

bool carries_16_bits(const Edge& edge) {
  if (edge.input_nr >= edge.function->num_inputs()) return false;
  const auto& expected = edge.function->input_metadata(edge.input_nr);
  return !expected.was_default_constructed() && !expected.is_nested_tensor() &&
         !expected.is_tensor_subclass() && expected.layout() == at::kStrided &&
         (expected.dtype() == at::kHalf || expected.dtype() == at::kBFloat16);
}

/// One use of a tensor: an edge from the node that used it.
struct Use {
  Node* node;
  std::size_t index;

  [[nodiscard]] const Edge& edge() const { return node->next_edge(index); }

  void redirect(const Edge& to) const {
    node->next_edges()[index] = to;
    // For an in-place write to a view, `CopySlices` wraps the operator's own node. The two must
    // keep the same edges, except for the first, which leads to the view.
    auto* wrapper = dynamic_cast<torch::autograd::CopySlices*>(node);
    if (wrapper != nullptr && wrapper->fn && index > 0) Use{wrapper->fn.get(), index}.redirect(to);
  }
};

std::vector<Use> uses_of_16_bit_tensors(Node& root) {
  std::vector<Use> uses;
  ska::flat_hash_set<const Node*> seen;
  for (std::vector<Node*> waiting = {&root}; !waiting.empty();) {
    Node* node = waiting.back();
    waiting.pop_back();
    for (std::size_t i = 0; i < node->num_outputs(); ++i) {
      const Edge& edge = node->next_edge(i);
      if (!edge.is_valid()) continue;
      if (carries_16_bits(edge)) uses.push_back({node, i});
      if (seen.insert(edge.function.get()).second) waiting.push_back(edge.function.get());
    }
  }
  return uses;
}

/// The edge of a new node that passes its fp32 gradient on to `target`. Autograd casts each
/// gradient to the type that its edge expects: up on the way in, and down on the way out.
Edge fp32_edge_to(const Edge& target) {
  const auto& expected = target.function->input_metadata(target.input_nr);
  const at::Tensor stand_in = at::empty({}, expected.options().dtype(at::kFloat))
                                  .expand_symint(expected.shape_as_dim_vector())
                                  .variable_data();
  torch::autograd::impl::set_gradient_edge(stand_in, target);
  const c10::AutoGradMode enable_grad(true);
  return torch::autograd::impl::gradient_edge(at::alias(stand_in));
}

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

void sum_shared_gradients_in_fp32(const at::Tensor& loss) {
  if (!loss.grad_fn() || c10::InferenceMode::is_enabled()) return;
  const std::vector<Use> uses = uses_of_16_bit_tensors(*loss.grad_fn());
  struct Target {
    std::int64_t uses = 0;
    Edge wide;
  };
  ska::flat_hash_map<Edge, Target> targets;
  for (const Use& use : uses) ++targets[use.edge()].uses;
  for (const Use& use : uses) {
    Target& target = targets[use.edge()];
    if (target.uses <= kShortSum) continue;
    if (!target.wide.is_valid()) target.wide = fp32_edge_to(use.edge());
    use.redirect(target.wide);
  }
}

}  // namespace ampengine::detail
