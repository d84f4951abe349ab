// fp16 ends at 65,504, so the square of 300 is infinite. CUDA's autocast runs the operators whose
// results can leave that range in fp32. The CPU's, which was made for bf16, does not; these kernels
// do it for fp16.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <span>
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

/// For operators that insist on one type, and may now meet an fp32 result beside an fp16 tensor.
/// In place, the written tensor decides; otherwise fp32 wins.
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

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BEFORE_AUTOCAST(library) {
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
