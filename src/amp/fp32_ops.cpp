// Operators that LibTorch's CPU autocast would get wrong in 16 bits, and that get fp32 here.
// fp16 ends at 65,504, so the square of 300 is infinite. CUDA's autocast runs the operators whose
// results can leave that range in fp32. The CPU's, which was made for bf16, does not.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "hooks/dispatch.h"

namespace ampengine::detail {
namespace {

bool is_cpu_tensor_of(const c10::IValue& value, c10::ScalarType type) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu() &&
         value.toTensor().scalar_type() == type;
}

bool holds_fp32(const c10::IValue& value) {
  return value.isTensorList() ? std::ranges::any_of(value.toListRef(), holds_fp32)
                              : is_cpu_tensor_of(value, at::kFloat);
}

/// The call's arguments under fp16 autocast, and otherwise none.
std::span<c10::IValue> fp16_arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (autocast_type_of_model_call() != at::kHalf) return {};
  return std::span(stack).last(op.schema().arguments().size());
}

void cast_all(std::span<c10::IValue> arguments, c10::ScalarType from, c10::ScalarType to) {
  for (c10::IValue& argument : arguments) {
    if (is_cpu_tensor_of(argument, from)) argument = argument.toTensor().to(to);
    if (!argument.isTensorList()) continue;
    std::vector<c10::IValue> items = argument.toListRef().vec();
    cast_all(items, from, to);
    argument = c10::fmap(items, [](const c10::IValue& item) { return item.toTensor(); });
  }
}

void run_in_fp32(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  const std::span<c10::IValue> arguments = fp16_arguments(op, *stack);
  if (!arguments.empty()) {
    const std::optional<int> dtype = op.schema().argumentIndexWithName("dtype");
    if (!dtype || arguments[*dtype].isNone()) cast_all(arguments, at::kHalf, at::kFloat);
  }
  op.redispatchBoxed(after_autocast_key(keys), stack);
}

/// For operators whose inputs must share a dtype, and may now get an fp32 result beside an fp16
/// tensor. In-place operators cast to the written tensor's dtype, the others to fp32.
void match_types(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  const std::span<c10::IValue> arguments = fp16_arguments(op, *stack);
  if (std::ranges::any_of(arguments, holds_fp32)) {
    const bool writes_fp16 = op.schema().is_mutable() && is_cpu_tensor_of(arguments[0], at::kHalf);
    writes_fp16 ? cast_all(arguments, at::kFloat, at::kHalf)
                : cast_all(arguments, at::kHalf, at::kFloat);
  }
  op.redispatchBoxed(after_autocast_key(keys), stack);
}

/// With 16-bit weights, LibTorch's CPU batch and group norms save their means in 16 bits. That
/// rounding error then enters every term of the weight's gradient with the same sign, and can
/// outgrow the sum. Given fp32 weights beside a 16-bit input, they keep the means in fp32.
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
  for (const char* name : {"pow.Tensor_Scalar",
                           "pow.Tensor_Tensor",
                           "pow.Scalar",
                           "exp",
                           "expm1",
                           "cosh",
                           "sinh",
                           "tan",
                           "reciprocal",
                           "rsqrt",
                           "sum",
                           "sum.dim_IntList",
                           "cumsum",
                           "cumprod",
                           "logsumexp",
                           "norm.Scalar",
                           "norm.ScalarOpt_dim",
                           "linalg_vector_norm",
                           "frobenius_norm.dim",
                           "dist",
                           "pdist",
                           "renorm",
                           "cosine_similarity"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_in_fp32>());
  }
  // clang-format off
  for (const char* name :
       {"index_put", "index_put_", "index_add", "index_add_", "index_copy", "index_copy_",
        "index_reduce", "index_reduce_", "scatter.src", "scatter_.src", "scatter.reduce",
        "scatter_.reduce", "scatter_add", "scatter_add_", "scatter_reduce.two",
        "scatter_reduce_.two", "masked_scatter", "masked_scatter_", "put", "put_", "lerp.Scalar",
        "lerp_.Scalar", "lerp.Tensor", "lerp_.Tensor", "dot", "vdot", "inner", "mv", "addmv",
        "addmv_", "addmm_", "addbmm_", "baddbmm_", "tensordot", "bilinear", "linalg_cross",
        "embedding_bag", "embedding_bag.padding_idx", "complex", "heaviside", "isclose", "allclose",
        "meshgrid", "meshgrid.indexing"}) {
    // clang-format on
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<match_types>());
  }
}

}  // namespace
}  // namespace ampengine::detail
