#include "hooks/direct_gradient.h"

#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "hooks/backward_graph.h"
#include "runtime/devices.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

using torch::autograd::Node;

bool has_hooks(Node& node) {
  return !node.pre_hooks().empty() || has_post_hooks(node) || !node.retains_grad_hooks().empty();
}

bool can_add_to(const at::Tensor& grad, const at::Tensor& parameter) {
  return is_ordinary_cpu_tensor(grad) && is_plain(grad) && !grad.requires_grad() &&
         !grad.is_inference() && grad.sizes() == parameter.sizes();
}

/// Backward passes on several threads may meet at one parameter.
struct NodeMutex : Node {
  static std::mutex& of(Node& node) { return node.*&NodeMutex::mutex_; }
};

}  // namespace

DirectGradient::DirectGradient(std::size_t input) : input_(input) {
  const auto running = torch::autograd::get_current_node();
  const auto* chosen_inputs = torch::autograd::get_current_graph_task_exec_info();
  if (!running || chosen_inputs == nullptr || !chosen_inputs->empty() ||
      at::GradMode::is_enabled() || torch::autograd::AnomalyMode::is_enabled() ||
      !running->post_hooks().empty()) {
    return;
  }
  Node* next = running->next_edge(input).function.get();
  if (next != nullptr && next->name() == "TBackward0" && !has_hooks(*next) &&
      next->tensor_pre_hooks().empty()) {
    transposed_ = true;
    next = next->next_edge(0).function.get();
  }
  auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(next);
  if (accumulator == nullptr || has_hooks(*accumulator)) return;
  const at::Tensor& parameter = accumulator->variable;
  if (!parameter.requires_grad() || !parameter.is_leaf() || !is_ordinary_cpu_tensor(parameter))
    return;
  lock_ = std::unique_lock(NodeMutex::of(*accumulator));
  const std::optional<LeafTap::Direct> tap = LeafTap::direct(parameter);
  if (!tap || (parameter.grad().defined() && !can_add_to(parameter.grad(), parameter))) return;
  tap_ = *tap;
  parameter_ = parameter;
}

at::Tensor DirectGradient::to_add_to(double* keep) const {
  if (!parameter_.defined() || !parameter_.grad().defined()) return {};
  const at::Tensor& grad = parameter_.grad();
  torch::autograd::impl::bump_version(grad);
  const double factor = LeafTap::begin_write(parameter_);
  if (keep != nullptr) *keep = factor;
  if (keep == nullptr && factor != 1) grad.mul_(factor);
  return transposed_ ? grad.t() : grad;
}

c10::ScalarType DirectGradient::type() const {
  return tap_.widens ? wide_type(parameter_) : gradient_type(input_);
}

at::Tensor DirectGradient::offer(at::Tensor gradient) const {
  if (!parameter_.defined()) return gradient;
  LeafTap::begin_write(parameter_);
  // Autograd gives a gradient the strides of its parameter. A view could not be detached in place.
  at::Tensor upright = transposed_ ? gradient.t() : gradient;
  if (upright.strides() != parameter_.strides())
    upright = at::empty_like(parameter_, upright.options()).copy_(upright);
  parameter_.mutable_grad() = upright.variable_data();
  return {};
}

c10::ScalarType gradient_type(std::size_t input) {
  const auto& edge = torch::autograd::get_current_node()->next_edge(input);
  return edge.function->input_metadata(edge.input_nr).dtype().toScalarType();
}

bool is_maker_observed(std::size_t input) {
  Node* maker = torch::autograd::get_current_node()->next_edge(input).function.get();
  if (maker == nullptr) return false;
  if (!maker->pre_hooks().empty() || !maker->tensor_pre_hooks().empty() ||
      !maker->retains_grad_hooks().empty())
    return true;
  const auto* chosen = torch::autograd::get_current_graph_task_exec_info();
  const auto found = chosen->find(maker);
  return found != chosen->end() && found->second.captures_ != nullptr;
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
