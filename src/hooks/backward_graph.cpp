#include "hooks/backward_graph.h"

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
#include <mutex>
#include <vector>

#include "hooks/widening_scope.h"

namespace ampengine::detail {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Edge;
using torch::autograd::Node;

bool carries_16_bits(const Edge& edge) {
  if (edge.input_nr >= edge.function->num_inputs()) return false;
  const auto& expected = edge.function->input_metadata(edge.input_nr);
  return !expected.was_default_constructed() && !expected.is_nested_tensor() &&
         !expected.is_tensor_subclass() && expected.layout() == at::kStrided &&
         (expected.dtype() == at::kHalf || expected.dtype() == at::kBFloat16);
}

using Use = BackwardGraph::Use;

/// Passes on several threads may share a graph. The first changes its edges, before any runs.
std::mutex edges_mutex;

const Edge& edge_of(const Use& use) { return use.node->next_edge(use.index); }

void redirect(const Use& use, const Edge& to) {
  use.node->next_edges()[use.index] = to;
  // For an in-place write to a view, `CopySlices` wraps the operator's own node. The two must keep
  // the same edges, except for the first, which leads to the view.
  auto* wrapper = dynamic_cast<torch::autograd::CopySlices*>(use.node);
  if (wrapper != nullptr && wrapper->fn && use.index > 0)
    redirect({wrapper->fn.get(), use.index}, to);
}

/// Visits each node once, but none that is fewer than `least_height` nodes above a leaf.
void for_each_node(const std::vector<Edge>& roots, const auto& visit,
                   std::uint64_t least_height = 0) {
  ska::flat_hash_set<const Node*> seen;
  std::vector<Node*> waiting;
  const auto add = [&](const std::vector<Edge>& edges) {
    for (const Edge& edge : edges) {
      if (edge.is_valid() &&
          (least_height == 0 || edge.function->topological_nr() >= least_height) &&
          seen.insert(edge.function.get()).second)
        waiting.push_back(edge.function.get());
    }
  };
  for (add(roots); !waiting.empty();) {
    Node& node = *waiting.back();
    waiting.pop_back();
    visit(node);
    add(node.next_edges());
  }
}

std::vector<Edge> roots_of(const at::Tensor& loss) {
  return {torch::autograd::impl::gradient_edge(loss)};
}

/// Null if the node does not add to a leaf's gradient.
const at::Tensor* leaf_of(Node& node) {
  const auto* sum = node.num_outputs() == 0 ? dynamic_cast<AccumulateGrad*>(&node) : nullptr;
  return sum != nullptr ? &sum->variable : nullptr;
}

/// It only carries the mark.
struct MarkHook final : torch::autograd::FunctionPreHook {
  explicit MarkHook(std::shared_ptr<const LossMark> its_mark) : mark(std::move(its_mark)) {}
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    return grads;
  }

  std::shared_ptr<const LossMark> mark;
};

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

void mark_loss(const at::Tensor& loss, std::shared_ptr<const LossMark> mark) {
  if (loss.grad_fn()) loss.grad_fn()->add_pre_hook(std::make_unique<MarkHook>(std::move(mark)));
}

BackwardGraph::BackwardGraph(const std::vector<Edge>& roots, bool accumulates,
                             const std::vector<Edge>& chosen)
    : is_nested(torch::autograd::get_current_graph_task_id() != -1) {
  ska::flat_hash_set<const Node*> chosen_nodes;
  std::uint64_t least_height = chosen.empty() ? 0 : UINT64_MAX;  // autograd stops there too
  for (const Edge& edge : chosen) {
    chosen_nodes.insert(edge.function.get());
    least_height = std::min(least_height, edge.is_valid() ? edge.function->topological_nr() : 0);
  }
  const auto visit = [&](Node& node) {
    const at::Tensor* leaf = accumulates ? leaf_of(node) : nullptr;
    if (leaf != nullptr && (chosen.empty() || chosen_nodes.count(&node) > 0))
      leaves.push_back(*leaf);
    for (const auto& hook : node.pre_hooks()) {
      if (const auto* ours = dynamic_cast<const MarkHook*>(hook.get())) marks.push_back(ours->mark);
    }
    for (std::size_t i = 0; i < node.num_outputs(); ++i) {
      if (node.next_edge(i).is_valid() && carries_16_bits(node.next_edge(i)))
        narrow_uses_.push_back({&node, i});
    }
  };
  const std::scoped_lock lock(edges_mutex);
  for_each_node(roots, visit, least_height);
}

void BackwardGraph::sum_shared_gradients_in_fp32(bool everywhere) const {
  if (std::ssize(narrow_uses_) <= kShortSum || c10::InferenceMode::is_enabled()) return;
  struct Target {
    std::int64_t uses = 0;
    Edge wide;
  };
  ska::flat_hash_map<Edge, Target> targets;
  const std::scoped_lock lock(edges_mutex);
  for (const Use& use : narrow_uses_) ++targets[edge_of(use)].uses;
  for (const Use& use : narrow_uses_) {
    Target& target = targets[edge_of(use)];
    if (target.uses <= kShortSum ||
        !(everywhere || was_made_in_scope(*use.node) || was_made_in_scope(*edge_of(use).function)))
      continue;
    if (!target.wide.is_valid()) target.wide = fp32_edge_to(edge_of(use));
    redirect(use, target.wide);
  }
}

std::vector<at::Tensor> leaves_of(const at::Tensor& loss) {
  return BackwardGraph(roots_of(loss), /*accumulates=*/true, {}).leaves;
}

void backward_leaf_by_leaf(const at::Tensor& loss, bool retain_graph,
                           const std::function<void(const at::Tensor&)>& whole) {
  // A node of our own, which is the first to run, learns which pass this is.
  const c10::AutoGradMode enable_grad(true);
  const at::Tensor root = at::alias(loss);
  struct Pass {
    std::mutex mutex;
    std::optional<int> id;
    const std::function<void(const at::Tensor&)>* whole =
        nullptr;  ///< Null once `backward` has returned.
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

  std::vector<std::pair<Node*, std::uintptr_t>> hooks;  // `root` keeps these nodes alive
  for_each_node(roots_of(root), [&](Node& node) {
    const at::Tensor* leaf = leaf_of(node);
    if (leaf == nullptr) return;
    hooks.emplace_back(&node, node.add_post_hook(std::make_unique<AfterLeaf>([pass, leaf] {
      const std::scoped_lock lock(pass->mutex);
      if (pass->whole != nullptr && pass->id == torch::autograd::get_current_graph_task_id())
        (*pass->whole)(*leaf);
    })));
  });
  root.backward({}, retain_graph);
  for (const auto& [node, key] : hooks) node->del_post_hook(key);
}

bool runs_on_one_stream(const at::Tensor& loss) {
  std::optional<c10::Stream> first;
  bool one = true;
  for_each_node(roots_of(loss), [&](Node& node) {
    const std::optional<c10::Stream> stream = node.stream();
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

}  // namespace ampengine::detail
