// LibTorch's batch, instance and group norms under 16-bit autocast on the CPU.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "hooks/dispatch.h"
#include "runtime/devices.h"

namespace ampengine::detail {
namespace {

bool is_finite(const at::Tensor& statistic) {
  const std::span values(statistic.const_data_ptr<float>(),
                         static_cast<std::size_t>(statistic.numel()));
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

/// With 16-bit weights, LibTorch's CPU batch and group norms save their means in 16 bits. That
/// rounding error then enters every term of the weight's gradient with the same sign, and can
/// outgrow the sum. Given fp32 weights beside a 16-bit input, they keep the means in fp32.
///
/// The running statistics are updated in copies. A batch that has overflowed is skipped by the
/// step, and must not leave them NaN for good.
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
  for (std::size_t i = 1; i < arguments.size() && autocast_type_of_model_call(); ++i) {
    if (!arguments[i].isTensor()) continue;
    const at::Tensor tensor = arguments[i].toTensor();
    if (!tensor.defined() || !is_ordinary_cpu_tensor(tensor)) continue;
    const bool is_updated = updates && schema.arguments()[i].name().starts_with("running_");
    arguments[i] = tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/is_updated);
    if (!is_updated) continue;
    stored.push_back(tensor);
    updated.push_back(arguments[i].toTensor());
  }
  op.redispatchBoxed(after_autocast_key(keys), stack);
  if (!std::ranges::all_of(updated, is_finite)) return;
  // Like LibTorch's own update of them, this does not count as a write for autograd.
  for (std::size_t i = 0; i < stored.size(); ++i)
    stored[i].variable_data().copy_(updated[i].detach());
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BEFORE_AUTOCAST(library) {
  for (const char* name : {"batch_norm", "instance_norm", "group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<normalise>());
}

}  // namespace
}  // namespace ampengine::detail
