// Runs one of LibTorch's CPU operators on fp32 copies of its 16-bit operands, and rounds the result
// once, as tensor cores do. amp/widened_ops.cpp lists them.
//
// Their kernels sit at the BackendSelect key, below autograd, which so keeps its own formulas and
// saves the 16-bit tensors. They act only on what an `Autocast` scope runs or has recorded.
// Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/Operators.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include <optional>
#include <string>
#include <tuple>

#include "hooks/dispatch.h"
#include "hooks/widening_scope.h"
#include "runtime/layout.h"

namespace ampengine::detail::widening {

/// What the tensors of a call have in common.
struct Operands {
  explicit Operands(const auto&... arguments) { (add(arguments), ...); }

  std::optional<c10::ScalarType> narrow;  ///< The 16-bit type among them.
  bool has_fp32 = false;
  bool has_other_types = false;
  bool has_both_16_bit_types = false;
  bool has_sparse = false;
  bool all_on_cpu = true;
  bool differentiable = false;

  /// If not, the call is invalid, and is passed on so that LibTorch reports the error.
  [[nodiscard]] bool have_one_type() const {
    return !has_other_types && has_fp32 != narrow.has_value();
  }

 private:
  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    const c10::ScalarType type = tensor.scalar_type();
    differentiable = differentiable || tensor.requires_grad();
    has_sparse = has_sparse || tensor.layout() != at::kStrided;
    all_on_cpu = all_on_cpu && tensor.is_cpu() && !tensor.is_mkldnn() && !tensor.is_nested();
    if (type == at::kHalf || type == at::kBFloat16) {
      has_both_16_bit_types = has_both_16_bit_types || narrow.value_or(type) != type;
      narrow = type;
    } else {
      (type == at::kFloat ? has_fp32 : has_other_types) = true;
    }
  }
  void add(const std::optional<at::Tensor>& tensor) {
    if (tensor) add(*tensor);
  }
  void add(const auto& /*other*/) {}
};

inline at::Tensor widen(const at::Tensor& tensor) {
  if (!tensor.defined() || !c10::isReducedFloatingType(tensor.scalar_type())) return tensor;
  if (tensor.layout() != at::kStrided) return tensor.to(at::kFloat);
  // A broadcast dimension stays broadcast.
  const at::Tensor stored = without_expansion(tensor, tensor);
  at::Tensor wide = stored.to(at::kFloat);
  return stored.is_same(tensor) ? wide : wide.expand(tensor.sizes());
}
inline std::optional<at::Tensor> widen(const std::optional<at::Tensor>& tensor) {
  return tensor ? std::optional(widen(*tensor)) : std::nullopt;
}
template <class Other>
Other widen(const Other& other) {
  return other;
}

inline void narrow(at::Tensor& tensor, c10::ScalarType type) {
  if (tensor.defined() && tensor.is_floating_point()) tensor = tensor.to(type);
}
template <class... Tensors>
void narrow(std::tuple<Tensors...>& tensors, c10::ScalarType type) {
  std::apply([&](auto&... each) { (narrow(each, type), ...); }, tensors);
}

/// A rule says which calls of an operator are taken over, and how. Rules derive from this one,
/// which takes every call with 16-bit operands, and hide the functions that they change.
struct Always {
  static bool applies(const Operands& operands, const auto&... /*arguments*/) {
    return operands.narrow.has_value();
  }
  /// A way to the result without LibTorch's operator; undefined if there is none. A rule that has
  /// one for several results has it whenever it applies.
  static at::Tensor shortcut(const auto&... /*arguments*/) { return {}; }
  static void round(auto& result, c10::ScalarType type, const Operands& /*operands*/) {
    narrow(result, type);
  }
};

template <class Op, class Rule, class Signature = typename Op::schema>
struct Widened;

template <class Op, class Rule, class Result, class First, class... Rest>
struct Widened<Op, Rule, Result(First, Rest...)> {
  static Result call(c10::DispatchKeySet keys, First first, Rest... rest) {
    if (auto result = attempt(keys, first, rest...)) return std::move(*result);
    return Op::redispatch(after_backend_select(keys), first, rest...);
  }

  template <class InPlace>
  static at::Tensor& in_place(c10::DispatchKeySet keys, at::Tensor& self, Rest... rest) {
    const auto result = attempt(keys, self, rest...);
    if (result && result->sizes() == self.sizes()) return self.copy_(*result);
    return InPlace::redispatch(after_backend_select(keys), self, rest...);
  }

  template <class Out>
  static at::Tensor& out(c10::DispatchKeySet keys, First first, Rest... rest, at::Tensor& to) {
    const Operands all(first, rest..., to);
    const bool fits = all.all_on_cpu && all.narrow && all.have_one_type() &&
                      !all.has_both_16_bit_types && !all.has_sparse;
    const auto result = fits ? attempt(keys, first, rest...) : std::nullopt;
    if (!result) return Out::redispatch(after_backend_select(keys), first, rest..., to);
    at::native::resize_output(to, result->sizes());
    return to.copy_(*result);
  }

 private:
  static std::optional<Result> attempt(c10::DispatchKeySet keys, First first, Rest... rest) {
    if (keys.highestBackendKey() != c10::BackendComponent::CPUBit) return std::nullopt;
    const Operands operands(first, rest...);
    if (!operands.all_on_cpu || operands.has_both_16_bit_types ||
        !in_widening_scope(operands.differentiable) || !Rule::applies(operands, first, rest...)) {
      return std::nullopt;
    }
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      if (at::Tensor result = Rule::shortcut(first, rest...); result.defined()) return result;
    } else if constexpr (std::is_same_v<Result, decltype(Rule::shortcut(first, rest...))>) {
      return Rule::shortcut(first, rest...);
    }
    if (!operands.narrow) return std::nullopt;
    const NoAutocast no_autocast;
    Result result = Op::redispatch(after_backend_select(keys), widen(first), widen(rest)...);
    Rule::round(result, *operands.narrow, operands);
    return result;
  }
};

template <class Op>
std::string full_name() {
  const std::string overload = Op::overload_name;
  return overload.empty() ? Op::name : std::string(Op::name) + "." + overload;
}

/// Registers the rule for an operator and, unless they are void, its in-place and out forms.
template <class Rule, class Op, class InPlace = void, class Out = void>
void add(torch::Library& library) {
  using Kernels = Widened<Op, Rule>;
  library.impl(full_name<Op>().c_str(), TORCH_FN(Kernels::call));
  if constexpr (!std::is_void_v<InPlace>)
    library.impl(full_name<InPlace>().c_str(), TORCH_FN(Kernels::template in_place<InPlace>));
  if constexpr (!std::is_void_v<Out>)
    library.impl(full_name<Out>().c_str(), TORCH_FN(Kernels::template out<Out>));
}

}  // namespace ampengine::detail::widening
