// On a CPU without a 16-bit matrix unit, LibTorch's 16-bit products are up to 100 times slower than
// its fp32 ones. These kernels widen the operands, work in fp32 and round once, as tensor cores do:
// matrix products block by block in our own kernel, the rest whole, through LibTorch's fp32 code.
// They sit at the BackendSelect key, below autograd, which so keeps its own formulas and saves the
// 16-bit tensors.
#include <ATen/Operators.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <optional>
#include <tuple>

#include "amp/widening_scope.h"
#include "optim/cpu_product.h"
#include "tensor_values.h"

namespace ampengine::detail {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

DispatchKeySet next_keys(DispatchKeySet keys) {
  return keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
}

/// What the floating operands of a call have in common.
struct Operands {
  std::optional<c10::ScalarType> narrow;
  bool has_other_types = false;
  bool all_fp32 = true;
  std::int64_t shortest_side = INT64_MAX;  ///< Of the last tensor, which in a product is a factor.
  bool conflict = false;
  bool differentiable = false;

  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    const c10::ScalarType type = tensor.scalar_type();
    differentiable = differentiable || tensor.requires_grad();
    all_fp32 = all_fp32 && type == at::kFloat;
    if (tensor.dim() >= 2) shortest_side = std::min(tensor.size(-1), tensor.size(-2));
    if (type == at::kHalf || type == at::kBFloat16) {
      conflict = conflict || narrow.value_or(type) != type;
      narrow = type;
    } else {
      has_other_types = true;
    }
  }
  void add(const std::optional<at::Tensor>& tensor) {
    if (tensor) add(*tensor);
  }
  void add(const auto& /*other*/) {}
};

/// What an operator allows beside its 16-bit operands. Other mixtures go on to LibTorch's error.
enum class Beside : std::uint8_t { kNothing, kOtherTypes };

/// The 16-bit type to widen from, if this call is to be widened.
template <class... Args>
std::optional<c10::ScalarType> type_to_widen(DispatchKeySet keys, Beside beside,
                                             const Args&... args) {
  if (keys.highestPriorityTypeId() != DispatchKey::CPU) return std::nullopt;
  Operands operands;
  (operands.add(args), ...);
  if (!operands.narrow || operands.conflict ||
      (operands.has_other_types && beside == Beside::kNothing) ||
      !cpu_needs_widening(*operands.narrow) || !in_widening_scope(operands.differentiable)) {
    return std::nullopt;
  }
  return operands.narrow;
}

at::Tensor widen(const at::Tensor& tensor) {
  if (!tensor.defined() || !c10::isReducedFloatingType(tensor.scalar_type())) return tensor;
  // A broadcast dimension stays broadcast.
  const at::Tensor stored = without_expansion(tensor, tensor);
  at::Tensor wide = stored.to(at::kFloat);
  return stored.is_same(tensor) ? wide : wide.expand(tensor.sizes());
}
std::optional<at::Tensor> widen(const std::optional<at::Tensor>& tensor) {
  return tensor ? std::optional(widen(*tensor)) : std::nullopt;
}
template <class Other>
Other widen(const Other& other) {
  return other;
}

void narrow(at::Tensor& tensor, c10::ScalarType type) {
  if (tensor.defined() && tensor.is_floating_point()) tensor = tensor.to(type);
}
template <class... Tensors>
void narrow(std::tuple<Tensors...>& tensors, c10::ScalarType type) {
  std::apply([&](auto&... each) { (narrow(each, type), ...); }, tensors);
}

/// The dimensions of the operator's matrices if our product kernel can stand in for it, or else 0.
template <class Op>
constexpr int kProductDimensions =
    std::is_same_v<Op, at::_ops::mm> || std::is_same_v<Op, at::_ops::addmm>      ? 2
    : std::is_same_v<Op, at::_ops::bmm> || std::is_same_v<Op, at::_ops::baddbmm> ? 3
                                                                                 : 0;

/// The product by our kernel, or nothing where it does not apply. All floating types agree.
at::Tensor own_product(int dimensions, const ProductOperands& operands) {
  if (!operands.fit_kernel(dimensions) || !cpu_prefers_own_product(operands.a.scalar_type()))
    return {};
  at::Tensor out = at::empty(operands.out_shape(), operands.a.options());
  cpu_product(operands, out);
  return out;
}
at::Tensor own_product(int dimensions, const at::Tensor& a, const at::Tensor& b) {
  return own_product(dimensions, {.a = a, .b = b});
}
at::Tensor own_product(int dimensions, const at::Tensor& addend, const at::Tensor& a,
                       const at::Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  if (alpha.isComplex() || beta.isComplex()) return {};
  return own_product(
      dimensions,
      {.a = a, .b = b, .addend = addend, .alpha = alpha.toDouble(), .beta = beta.toDouble()});
}

/// Whether this is an fp32 product in a scope, and wide enough to fill the kernel's register block.
template <class... Args>
bool is_scoped_fp32(DispatchKeySet keys, const Args&... args) {
  if (keys.highestPriorityTypeId() != DispatchKey::CPU) return false;
  Operands operands;
  (operands.add(args), ...);
  return !operands.narrow && operands.all_fp32 && operands.shortest_side >= 16 &&
         in_widening_scope(operands.differentiable);
}

template <class Op, Beside Allowed = Beside::kNothing, class Signature = typename Op::schema>
struct Widened;

template <class Op, Beside Allowed, class Result, class... Args>
struct Widened<Op, Allowed, Result(Args...)> {
  static Result run(DispatchKeySet keys, c10::ScalarType type, Args... args) {
    if constexpr (kProductDimensions<Op> > 0) {
      if (Result result = own_product(kProductDimensions<Op>, args...); result.defined())
        return result;
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Result result = Op::redispatch(keys, widen(args)...);
    if constexpr (std::is_same_v<Op, at::_ops::_scaled_dot_product_flash_attention_for_cpu>) {
      narrow(std::get<0>(result), type);  // the log-sum-exp is fp32 for every input type
    } else {
      narrow(result, type);
    }
    return result;
  }

  static Result call(DispatchKeySet keys, Args... args) {
    keys = next_keys(keys);
    if constexpr (kProductDimensions<Op> > 0) {
      if (is_scoped_fp32(keys, args...)) {
        if (Result result = own_product(kProductDimensions<Op>, args...); result.defined())
          return result;
      }
    }
    const auto type = type_to_widen(keys, Allowed, args...);
    return type ? run(keys, *type, args...) : Op::redispatch(keys, args...);
  }
};

/// The in-place and out forms of `Plain`.
template <class Plain, class Signature = typename Plain::schema>
struct Writing;

template <class Plain, class... Rest>
struct Writing<Plain, at::Tensor(const at::Tensor&, Rest...)> {
  template <class Op>
  static at::Tensor& in_place(DispatchKeySet keys, at::Tensor& self, Rest... rest) {
    keys = next_keys(keys);
    if (const auto type = type_to_widen(keys, Beside::kNothing, self, rest...)) {
      const at::Tensor result = Widened<Plain>::run(keys, *type, self, rest...);
      if (result.sizes() == self.sizes()) return self.copy_(result);
    }
    return Op::redispatch(keys, self, rest...);
  }

  template <class Op>
  static at::Tensor& out(DispatchKeySet keys, const at::Tensor& self, Rest... rest,
                         at::Tensor& to) {
    keys = next_keys(keys);
    const auto type = type_to_widen(keys, Beside::kNothing, self, rest..., to);
    if (!type) return Op::redispatch(keys, self, rest..., to);
    const at::Tensor result = Widened<Plain>::run(keys, *type, self, rest...);
    at::native::resize_output(to, result.sizes());
    return to.copy_(result);
  }
};

template <class Op, Beside Allowed = Beside::kNothing>
void widen_op(torch::Library& library) {
  library.impl(Op::name, TORCH_FN((Widened<Op, Allowed>::call)));
}

template <class Plain, class Out, class InPlace = void>
void widen_all_forms(torch::Library& library) {
  widen_op<Plain>(library);
  const std::string out_name = std::string(Out::name) + "." + Out::overload_name;
  library.impl(out_name.c_str(), TORCH_FN(Writing<Plain>::template out<Out>));
  if constexpr (!std::is_void_v<InPlace>) {
    library.impl(InPlace::name, TORCH_FN(Writing<Plain>::template in_place<InPlace>));
  }
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp): LibTorch's way to
// register
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  namespace ops = at::_ops;
  widen_all_forms<ops::mm, ops::mm_out>(library);
  widen_all_forms<ops::bmm, ops::bmm_out>(library);
  widen_all_forms<ops::addmm, ops::addmm_out, ops::addmm_>(library);
  widen_all_forms<ops::baddbmm, ops::baddbmm_out, ops::baddbmm_>(library);
  widen_all_forms<ops::addbmm, ops::addbmm_out, ops::addbmm_>(library);
  widen_op<ops::mv>(library);
  widen_op<ops::addmv>(library);
  widen_op<ops::_addmm_activation>(library);
  widen_op<ops::convolution>(library);
  widen_op<ops::_convolution>(library);
  widen_op<ops::convolution_backward>(library);
  widen_op<ops::_scaled_dot_product_flash_attention_for_cpu, Beside::kOtherTypes>(library);
  widen_op<ops::_scaled_dot_product_flash_attention_for_cpu_backward, Beside::kOtherTypes>(library);
  // LibTorch adds the rows of repeated tokens up in 16 bits, and loses the later ones.
  widen_op<ops::embedding_dense_backward, Beside::kOtherTypes>(library);
  // LSTM, which on these CPUs otherwise fails under autocast.
  widen_op<ops::mkldnn_rnn_layer, Beside::kOtherTypes>(library);
  widen_op<ops::mkldnn_rnn_layer_backward, Beside::kOtherTypes>(library);
}

}  // namespace
}  // namespace ampengine::detail
