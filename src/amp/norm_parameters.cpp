// With 16-bit weights, LibTorch's CPU batch and group norms save their means in 16 bits. That
// rounding error then enters every term of the weight's gradient with the same sign, and can
// outgrow the sum. Given fp32 weights beside a 16-bit input, they keep the means in fp32.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>
#include <utility>
#include <vector>

#include "hooks/dispatch.h"

namespace ampengine::detail {
namespace {

void widen_norm_parameters(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  std::vector<std::pair<at::Tensor, at::Tensor>> running_statistics;
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const std::span<c10::IValue> arguments = std::span(*stack).last(declared.size());
  for (std::size_t i = 1; i < arguments.size() && autocast_type_of_model_call(); ++i) {
    if (!arguments[i].isTensor()) continue;
    const at::Tensor tensor = arguments[i].toTensor();
    if (!tensor.defined() || !tensor.is_cpu() || !c10::isReducedFloatingType(tensor.scalar_type()))
      continue;
    arguments[i] = tensor.to(at::kFloat);
    if (declared[i].name().starts_with("running_"))
      running_statistics.emplace_back(tensor, arguments[i].toTensor());
  }
  op.redispatchBoxed(after_autocast_key(keys), stack);
  // Like LibTorch's own update of them, this does not count as a write for autograd.
  for (const auto& [stored, updated] : running_statistics)
    stored.variable_data().copy_(updated.detach());
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BEFORE_AUTOCAST(library) {
  for (const char* name : {"batch_norm", "instance_norm", "group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<widen_norm_parameters>());
}

}  // namespace
}  // namespace ampengine::detail
