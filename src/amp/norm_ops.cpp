// LibTorch's batch, instance and group norms inside an `Autocast` scope.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "amp/serve.h"
#include "ops/channel_norm.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

bool is_finite(const at::Tensor& statistic) {
  if (statistic.scalar_type() != at::kFloat || !statistic.is_contiguous())
    return statistic.isfinite().all().item<bool>();
  const std::span values(statistic.const_data_ptr<float>(),
                         static_cast<std::size_t>(statistic.numel()));
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

/// Copies the updated statistics to the stored ones, unless any is not finite. Like LibTorch's own
/// update of them, this does not count as a write for autograd.
void store_if_finite(const std::vector<at::Tensor>& updated,
                     const std::vector<at::Tensor>& stored) {
  if (stored.empty()) return;
  const NoAutocast no_autocast;
  const c10::NoGradGuard no_grad;
  if (stored.front().is_cpu()) {
    if (!std::ranges::all_of(updated, is_finite)) return;
    for (std::size_t i = 0; i < stored.size(); ++i) stored[i].variable_data().copy_(updated[i]);
    return;
  }
  // The host does not wait for a GPU. A NaN makes the norm NaN.
  const at::Tensor are_finite = at::linalg_vector_norm(at::cat(updated), HUGE_VAL).lt(HUGE_VAL);
  for (std::size_t i = 0; i < stored.size(); ++i) {
    at::Tensor to = stored[i].variable_data();
    at::where_out(to, are_finite, updated[i], to);
  }
}

/// Our kernel's result for `batch_norm` or `group_norm`, or an undefined tensor; see serve.h.
at::Tensor serve_norm(const std::string& name, std::span<const c10::IValue> arguments) {
  const auto tensor = [&](std::size_t i) {
    return arguments[i].isTensor() ? arguments[i].toTensor() : at::Tensor();
  };
  const at::Tensor input = tensor(0);
  if (!autocast_type_of_model_call() || !is_served(input) || !is_narrow(input) || input.dim() < 2)
    return {};
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    const at::Tensor values = tensor(i);
    if (values.defined() && !(is_served(values, input.size(1)) && values.dtype() == at::kFloat))
      return {};
  }
  if (name == "aten::group_norm") {
    const std::int64_t groups = arguments[1].toInt();
    if (groups < 1 || input.size(1) % groups != 0) return {};
    return own_group_norm(input, groups, tensor(2), tensor(3), arguments[4].toDouble());
  }
  if (name != "aten::batch_norm") return {};
  const RunningStatistics running{tensor(3), tensor(4), arguments[6].toDouble()};
  const bool training = arguments[5].toBool();
  const auto fits = [](const at::Tensor& statistic) {
    return statistic.defined() && statistic.is_contiguous() && !statistic.requires_grad();
  };
  const bool has_none = !running.mean.defined() && !running.variance.defined();
  if (has_none ? !training : !fits(running.mean) || !fits(running.variance)) return {};
  return own_batch_norm(input, tensor(1), tensor(2), running, training, arguments[7].toDouble());
}

/// With 16-bit weights, LibTorch's CPU batch and group norms save their means in 16 bits. That
/// rounding error then enters every term of the weight's gradient with the same sign, and can
/// outgrow the sum. Given fp32 weights beside a 16-bit input, they keep the means in fp32.
///
/// On any device and in any precision, the running statistics are updated in copies. A batch that
/// has overflowed is skipped by the step, and must not leave them NaN for good.
void normalise(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> arguments = std::span(*stack).last(schema.arguments().size());
  const auto is_set = [&](const char* flag) {
    const std::optional<int> place = schema.argumentIndexWithName(flag);
    return place && arguments[*place].toBool();
  };
  const bool updates = is_set("training") || is_set("use_input_stats");
  std::vector<at::Tensor> stored;
  std::vector<at::Tensor> updated;
  for (std::size_t i = 1; i < arguments.size() && is_model_call(); ++i) {
    if (!arguments[i].isTensor()) continue;
    const at::Tensor tensor = arguments[i].toTensor();
    if (!tensor.defined() || !(tensor.is_cpu() || tensor.is_cuda()) || tensor.numel() == 0 ||
        tensor.layout() != at::kStrided || needs_stock_operators(tensor))
      continue;
    const bool is_updated = updates && schema.arguments()[i].name().starts_with("running_");
    const bool widens = tensor.is_cpu() && is_narrow(tensor) && autocast_type_of_model_call();
    if (widens || is_updated)
      arguments[i] = tensor.to(widens ? at::kFloat : tensor.scalar_type(), false, /*copy=*/true);
    if (!is_updated) continue;
    stored.push_back(tensor);
    updated.push_back(arguments[i].toTensor());
  }
  if (at::Tensor result = serve_norm(schema.name(), arguments); result.defined()) {
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(result));
  } else {
    op.redispatchBoxed(after_autocast_key(keys), stack);
  }
  store_if_finite(updated, stored);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BEFORE_AUTOCAST(library) {
  for (const char* name : {"batch_norm", "instance_norm", "group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<normalise>());
}

}  // namespace
}  // namespace ampengine::detail
