#include "hooks/gradient_hooks.h"

#include <ATen/ops/alias.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

namespace ampengine::detail {
namespace {

using torch::autograd::PostAccumulateGradHook;

using ListenerList = std::vector<std::weak_ptr<GradientListener>>;

void tell(const ListenerList& list, const at::Tensor& parameter) {
  for (const auto& weak : list) {
    if (const auto listener = weak.lock()) (*listener)(parameter);
  }
}

void add_to(ListenerList& list, const std::shared_ptr<GradientListener>& listener) {
  std::erase_if(list, [&](const auto& weak) { return weak.expired() || weak.lock() == listener; });
  list.push_back(listener);
}

/// A tensor has room for one such hook, so this one also runs the hook that it replaced.
struct Listeners final : PostAccumulateGradHook {
  void operator()(const at::Tensor& parameter) override {
    if (replaced) (*replaced)(parameter);
    tell(observers, parameter);
  }

  std::unique_ptr<PostAccumulateGradHook> replaced;
  ListenerList observers;
  std::array<std::shared_ptr<void>, 2> attachments;
};

/// Null if the tensor has no hook.
PostAccumulateGradHook* hook_of(const at::Tensor& parameter) {
  if (torch::autograd::impl::get_autograd_meta(parameter) == nullptr) return nullptr;
  return torch::autograd::impl::post_acc_grad_hooks(parameter).get();
}

Listeners& listeners_of(const at::Tensor& parameter) {
  torch::autograd::impl::materialize_autograd_meta(parameter);
  std::unique_ptr<PostAccumulateGradHook>& hook =
      torch::autograd::impl::post_acc_grad_hooks(parameter);
  if (dynamic_cast<Listeners*>(hook.get()) == nullptr) {
    auto ours = std::make_unique<Listeners>();
    ours->replaced = std::move(hook);
    hook = std::move(ours);
  }
  return dynamic_cast<Listeners&>(*hook);
}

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

void for_each_use(Node& root, const auto& visit) {
  ska::flat_hash_set<const Node*> seen;
  for (std::vector<Node*> waiting = {&root}; !waiting.empty();) {
    Node* node = waiting.back();
    waiting.pop_back();
    for (std::size_t i = 0; i < node->num_outputs(); ++i) {
      const Edge& edge = node->next_edge(i);
      if (!edge.is_valid()) continue;
      visit(Use{node, i});
      if (seen.insert(edge.function.get()).second) waiting.push_back(edge.function.get());
    }
  }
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

/// Follows a leaf's `AccumulateGrad`, which the engine runs once a pass, after all of the leaf's
/// uses. It does so even where they wrote straight into `.grad`, and gave it nothing to add.
struct AfterLeaf final : torch::autograd::FunctionPostHook {
  explicit AfterLeaf(std::function<void()> function) : call(std::move(function)) {}
  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& outputs,
      const torch::autograd::variable_list& /*inputs*/) override {
    call();
    return outputs;
  }

  std::function<void()> call;
};

}  // namespace

void backward_leaf_by_leaf(const at::Tensor& loss, bool retain_graph,
                           const GradientListener& whole) {
  // A node of our own, which is the first to run, learns which pass this is.
  const c10::AutoGradMode enable_grad(true);
  const at::Tensor root = at::alias(loss);
  struct Pass {
    std::mutex mutex;
    std::optional<int> id;
    const GradientListener* whole = nullptr;  ///< Null once `backward` has returned.
  };
  const auto pass = std::make_shared<Pass>();
  pass->whole = &whole;
  root.register_hook([pass](const at::Tensor& /*grad*/) {
    const std::scoped_lock lock(pass->mutex);
    pass->id = torch::autograd::get_current_graph_task_id();
  });
  // When a node throws, `backward` returns at once, while other devices' threads may be in a hook.
  // So the hooks are then only silenced, and not removed.
  const auto silence = c10::make_scope_exit([&] {
    const std::scoped_lock lock(pass->mutex);
    pass->whole = nullptr;
  });

  std::vector<std::pair<Edge, std::uintptr_t>> hooks;
  ska::flat_hash_set<const Node*> seen;
  for_each_use(*root.grad_fn(), [&](const Use& use) {
    auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(use.edge().function.get());
    if (leaf == nullptr || !seen.insert(leaf).second) return;
    hooks.emplace_back(use.edge(), leaf->add_post_hook(std::make_unique<AfterLeaf>([pass, leaf] {
      const std::scoped_lock lock(pass->mutex);
      if (pass->whole != nullptr && pass->id == torch::autograd::get_current_graph_task_id())
        (*pass->whole)(leaf->variable);
    })));
  });
  root.backward({}, retain_graph);
  for (const auto& [edge, key] : hooks) edge.function->del_post_hook(key);
}

bool runs_on_one_stream(const at::Tensor& loss) {
  if (!loss.grad_fn()) return true;
  std::optional<c10::Stream> first = loss.grad_fn()->stream();
  bool one = true;
  for_each_use(*loss.grad_fn(), [&](const Use& use) {
    const std::optional<c10::Stream> stream = use.edge().function->stream();
    if (!first) first = stream;
    one = one && (!stream || stream == first);
  });
  return one;
}

bool has_post_hooks(const Node& node) {
  return std::ranges::any_of(node.post_hooks(), [](const auto& hook) {
    return dynamic_cast<const AfterLeaf*>(hook.get()) == nullptr;
  });
}

void observe_gradient(const at::Tensor& parameter,
                      const std::shared_ptr<GradientListener>& observer) {
  add_to(listeners_of(parameter).observers, observer);
}

bool has_gradient_listener(const at::Tensor& parameter) {
  const PostAccumulateGradHook* hook = hook_of(parameter);
  const auto* ours = dynamic_cast<const Listeners*>(hook);
  return ours != nullptr ? ours->replaced != nullptr : hook != nullptr;
}

void tell_gradient_observers(const at::Tensor& parameter) {
  if (const auto* ours = dynamic_cast<const Listeners*>(hook_of(parameter)))
    tell(ours->observers, parameter);
}

std::shared_ptr<void> attachment_of(const at::Tensor& tensor, Attachment which) {
  const auto* ours = dynamic_cast<const Listeners*>(hook_of(tensor));
  return ours != nullptr ? ours->attachments.at(static_cast<std::size_t>(which)) : nullptr;
}

void attach(const at::Tensor& tensor, Attachment which, std::shared_ptr<void> attachment) {
  listeners_of(tensor).attachments.at(static_cast<std::size_t>(which)) = std::move(attachment);
}

void set_resized_data(const at::Tensor& leaf, const at::Tensor& values) {
  leaf.set_data(values);
  if (!leaf.is_inference()) torch::autograd::impl::bump_version(leaf);
  if (auto* meta = torch::autograd::impl::get_autograd_meta(leaf)) meta->grad_accumulator_.reset();
}

std::vector<at::Tensor> leaves_of(const at::Tensor& loss) {
  std::vector<at::Tensor> leaves;
  if (!loss.grad_fn()) return {loss};
  for_each_use(*loss.grad_fn(), [&](const Use& use) {
    if (const auto* leaf =
            dynamic_cast<torch::autograd::AccumulateGrad*>(use.edge().function.get()))
      leaves.push_back(leaf->variable);
  });
  return leaves;
}

void sum_shared_gradients_in_fp32(const at::Tensor& loss) {
  if (!loss.grad_fn() || c10::InferenceMode::is_enabled()) return;
  std::vector<Use> uses;
  for_each_use(*loss.grad_fn(), [&](const Use& use) {
    if (carries_16_bits(use.edge())) uses.push_back(use);
  });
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
