// Applies a `CastPolicy` to a call. The casts are above autograd, so backward runs in the same
// types as forward. An operator without a policy has no kernel here, and so pays nothing.
#include "amp/cast_policy.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "hooks/dispatch.h"
#include "runtime/layout.h"

namespace ampengine::detail {
namespace {

using Arguments = std::span<c10::IValue>;

bool is_under_autocast(const at::Tensor& tensor) {
  return tensor.defined() && autocast_type_of_model_call(tensor.device().type());
}
bool is_16_bit(const at::Tensor& tensor) { return is_under_autocast(tensor) && is_narrow(tensor); }
bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// The floating-point types among a call's tensors.
struct Types {
  /// `with_numbers`: tensors of no dimensions count, which in LibTorch's own promotion do not.
  void add(const c10::IValue& argument, bool with_numbers) {
    if (argument.isTensorList()) {
      for (const c10::IValue& item : argument.toListRef()) add(item, with_numbers);
    }
    if (!argument.isTensor() || !is_under_autocast(argument.toTensor())) return;
    const at::Tensor& tensor = argument.toTensor();
    if (!narrow && is_narrow(tensor)) {
      narrow = tensor.scalar_type();
      is_fp16_scope = autocast_type_of_model_call(tensor.device().type()) == at::kHalf;
    }
    if ((tensor.is_floating_point() || tensor.is_complex()) && (with_numbers || tensor.dim() > 0))
      has_others = has_others || tensor.scalar_type() != narrow;
  }

  std::optional<c10::ScalarType> narrow;  ///< The first 16-bit one.
  bool is_fp16_scope = false;             ///< On that tensor's device.
  bool has_others = false;
};

/// Whether the result of an fp32 call can be copied into it.
bool takes_copy(const c10::IValue& written) {
  if (!written.isTensor() || !written.toTensor().defined()) return true;
  const at::Tensor& tensor = written.toTensor();
  return is_16_bit(tensor) ? tensor.layout() == at::kStrided && !tensor.is_nested()
                           : tensor.dtype() != at::kComplexHalf;
}

double largest(c10::ScalarType narrow) {
  return narrow == at::kHalf ? static_cast<double>(std::numeric_limits<at::Half>::max())
                             : static_cast<double>(std::numeric_limits<at::BFloat16>::max());
}

/// Whether it is a finite scalar that the type cannot hold. Sizes and indices are not scalars.
bool is_too_large(const c10::Argument& declared, const c10::IValue& argument,
                  c10::ScalarType narrow) {
  if (!argument.isDouble() && !argument.isInt()) return false;
  const double value = argument.toScalar().toDouble();
  return std::isfinite(value) && std::abs(value) > largest(narrow) &&
         c10::NumberType::get()->isSubtypeOf(*declared.type());
}

void cast_tensors(c10::IValue& argument, const auto& cast) {
  if (argument.isTensor()) argument = cast(argument.toTensor());
  if (argument.isTensorList()) argument = c10::fmap(argument.toTensorVector(), cast);
}

/// A tensor that the operator writes to keeps its type, and gets the result of its fp32 copy.
void call_in_fp32(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const NoAutocast no_autocast;  // the matmuls inside the operator stay in fp32 too
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const Arguments arguments = std::span(stack).last(declared.size());
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    cast_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (!tensor.defined() || !is_narrow(tensor)) return tensor;
      at::Tensor wide = tensor.to(at::kFloat);
      if (is_written(declared[i])) written.emplace_back(tensor, wide);
      return wide;
    });
  }
  op.callBoxed(&stack);
  for (const auto& [tensor, wide] : written) {
    at::native::resize_output(tensor, wide.sizes());
    tensor.copy_(wide);
    for (c10::IValue& result : std::span(stack).last(op.schema().returns().size())) {
      if (result.isTensor() && result.toTensor().is_same(wide)) result = tensor;
    }
  }
}

/// For an in-place operator, which often changes a few rows of many: the other arguments take the
/// written tensor's type. A value or bound that is too large becomes that type's largest, which
/// masks as well. Returns false, and changes nothing, if a factor is too large.
bool fit_to_first(const c10::FunctionSchema& schema, Arguments arguments) {
  const c10::ScalarType type = arguments.front().toTensor().scalar_type();
  for (const char* factor : {"alpha", "beta", "weight"}) {
    const std::optional<int> place = schema.argumentIndexWithName(factor);
    if (place && is_too_large(schema.arguments()[*place], arguments[*place], type)) return false;
  }
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    if (is_too_large(schema.arguments()[i], arguments[i], type))
      arguments[i] = std::copysign(largest(type), arguments[i].toScalar().toDouble());
    cast_tensors(arguments[i], [&](const at::Tensor& tensor) {
      const bool is_cast =
          is_16_bit(tensor) || (is_under_autocast(tensor) && tensor.dtype() == at::kFloat);
      return is_cast ? tensor.to(type) : tensor;
    });
  }
  return true;
}

bool applies(CastPolicy policy, const c10::FunctionSchema& schema, Arguments arguments) {
  if (!autocast_type_of_model_call(at::kCPU) && !autocast_type_of_model_call(at::kCUDA))
    return false;
  const std::vector<c10::Argument>& declared = schema.arguments();
  Types types;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(declared[i]) && !takes_copy(arguments[i])) return false;
    const bool has_type = declared[i].name().ends_with("dtype") && !arguments[i].isNone();
    if (has_type && (policy != CastPolicy::kFp32 || arguments[i].toScalarType() != at::kFloat))
      return false;  // the caller has chosen
    types.add(arguments[i], policy != CastPolicy::kOut || declared[i].is_out());
  }
  if (policy == CastPolicy::kFp32) return types.narrow || types.has_others;
  if (!types.narrow) return false;
  if (policy == CastPolicy::kFp32ForFp16) return types.is_fp16_scope;
  if (policy != CastPolicy::kScalarRange && types.has_others) return true;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (is_too_large(declared[i], arguments[i], *types.narrow)) return true;
  }
  return false;
}

template <CastPolicy Policy>
void call_with(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Arguments arguments = std::span(*stack).last(schema.arguments().size());
  if (applies(Policy, schema, arguments)) {
    const bool in_place = is_written(schema.arguments().front()) && arguments.front().isTensor() &&
                          is_16_bit(arguments.front().toTensor());
    if (Policy == CastPolicy::kFp32 || !in_place || !fit_to_first(schema, arguments))
      return call_in_fp32(op, *stack);
  }
  op.redispatchBoxed(after_autocast_key(keys), stack);
}

std::optional<CastPolicy> policy_for(const c10::FunctionSchema& schema) {
  constexpr std::string_view kNamespace = "aten::";
  if (!schema.name().starts_with(kNamespace)) return std::nullopt;
  const std::string_view name = std::string_view(schema.name()).substr(kNamespace.size());
  const std::optional<CastPolicy> listed = cast_policy_of(name);
  if (listed == CastPolicy::kFp32 || listed == CastPolicy::kPromote || !schema.is_mutable())
    return listed;
  if (!schema.arguments().back().is_out())
    return listed != CastPolicy::kFp32ForFp16 ? listed : std::nullopt;
  // Hardly any `out=` form takes a 16-bit input for an fp32 result. Left out are the internal ones,
  // those that look at bits or memory, and those that update statistics.
  const bool is_special = name.starts_with('_') || name.starts_with("view") ||
                          name.starts_with("as_strided") || name == "nextafter" ||
                          name.find("batch_norm") != std::string_view::npos;
  return is_special ? listed : CastPolicy::kOut;
}

torch::CppFunction kernel_for(CastPolicy policy) {
  using torch::CppFunction;
  if (policy == CastPolicy::kFp32)
    return CppFunction::makeFromBoxedFunction<call_with<CastPolicy::kFp32>>();
  if (policy == CastPolicy::kFp32ForFp16)
    return CppFunction::makeFromBoxedFunction<call_with<CastPolicy::kFp32ForFp16>>();
  if (policy == CastPolicy::kPromote)
    return CppFunction::makeFromBoxedFunction<call_with<CastPolicy::kPromote>>();
  if (policy == CastPolicy::kScalarRange)
    return CppFunction::makeFromBoxedFunction<call_with<CastPolicy::kScalarRange>>();
  return CppFunction::makeFromBoxedFunction<call_with<CastPolicy::kOut>>();
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
AMPENGINE_BEFORE_AUTOCAST(library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (const auto policy = op ? policy_for(op->schema()) : std::nullopt)
      library.impl(c10::toString(name).c_str(), kernel_for(*policy));
  }
}

}  // namespace
}  // namespace ampengine::detail
