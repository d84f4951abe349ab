#include "hooks/direct_gradient.h"

#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "hooks/gradient_hooks.h"
#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

using torch::autograd::Node;

bool has_hooks(Node& node) {
  return !node.pre_hooks().empty() || has_post_hooks(node) || !node.tensor_pre_hooks().empty() ||
         !node.retains_grad_hooks().empty();
}

/// Backward passes on several threads may meet at one parameter.
struct NodeMutex : Node {
  static std::mutex& of(Node& node) { return node.*&NodeMutex::mutex_; }
};

}  // namespace

DirectGradient::DirectGradient(std::size_t input) {
  const auto running = torch::autograd::get_current_node();
  const auto* chosen_inputs = torch::autograd::get_current_graph_task_exec_info();
  if (!running || chosen_inputs == nullptr || !chosen_inputs->empty() ||
      at::GradMode::is_enabled() || torch::autograd::AnomalyMode::is_enabled() ||
      !running->post_hooks().empty()) {
    return;
  }
  Node* next = running->next_edge(input).function.get();
  if (next != nullptr && next->name() == "TBackward0" && !has_hooks(*next)) {
    transposed_ = true;
    next = next->next_edge(0).function.get();
  }
  auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(next);
  if (accumulator == nullptr || has_hooks(*accumulator)) return;
  const at::Tensor& parameter = accumulator->variable;
  if (has_gradient_listener(parameter) || !parameter.requires_grad() || !parameter.is_leaf() ||
      !is_ordinary_cpu_tensor(parameter))
    return;
  lock_ = std::unique_lock(NodeMutex::of(*accumulator));
  parameter_ = parameter;
}

at::Tensor DirectGradient::to_add_to() const {
  if (!parameter_.defined()) return {};
  const at::Tensor& grad = parameter_.grad();
  if (!grad.defined() || !is_ordinary_cpu_tensor(grad) || !is_plain(grad) || grad.requires_grad() ||
      grad.is_inference() || grad.sizes() != parameter_.sizes()) {
    return {};
  }
  torch::autograd::impl::bump_version(grad);
  tell_gradient_observers(parameter_);
  return transposed_ ? grad.t() : grad;
}

at::Tensor DirectGradient::offer(at::Tensor gradient) const {
  if (!parameter_.defined() || parameter_.grad().defined()) return gradient;
  const at::Tensor upright = transposed_ ? gradient.t() : gradient;
  // Autograd gives a gradient the type and strides of its parameter.
  if (upright.dtype() != parameter_.dtype() || upright.sizes() != parameter_.sizes() ||
      upright.strides() != parameter_.strides()) {
    return gradient;
  }
  parameter_.mutable_grad() = upright.variable_data();  // not a view, which could not be detached
  tell_gradient_observers(parameter_);
  return {};
}

c10::ScalarType gradient_type(std::size_t input) {
  const auto& edge = torch::autograd::get_current_node()->next_edge(input);
  return edge.function->input_metadata(edge.input_nr).dtype().toScalarType();
}

at::Tensor with_history_of(std::size_t input, const at::Tensor& cast) {
  const auto& edge = torch::autograd::get_current_node()->next_edge(input);
  if (cast.requires_grad() || !edge.is_valid()) return cast;
  // Autograd casts each gradient to the type that its edge expects.
  at::Tensor joined = cast.variable_data();
  torch::autograd::impl::set_gradient_edge(joined, edge);
  return joined;
}

}  // namespace ampengine::detail
