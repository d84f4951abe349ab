// How LibTorch's own layers reach ampengine's kernels under 16-bit autocast on the CPU, so that an
// unchanged model gets faster. A call that our kernels do not support falls back to LibTorch. So
// does an invalid call, so that LibTorch reports the error.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_unsafe_view.h>
#include <torch/library.h>

#include "hooks/dispatch.h"
#include "runtime/devices.h"

namespace ampengine::detail {

using MaybeTensor = std::optional<at::Tensor>;

inline bool is_served(const at::Tensor& tensor) {
  return tensor.defined() && is_ordinary_cpu_tensor(tensor) && tensor.numel() > 0 &&
         !tensor.is_neg() && !tensor._is_zerotensor();
}
inline bool is_served(const at::Tensor& tensor, at::IntArrayRef sizes) {
  return is_served(tensor) && tensor.sizes() == sizes;
}
inline bool is_absent(const MaybeTensor& tensor) { return !tensor || !tensor->defined(); }
inline bool is_absent_or(const MaybeTensor& tensor, at::IntArrayRef sizes) {
  return !tensor || !tensor->defined() || is_served(*tensor, sizes);
}

/// For a view of a new result that backward does not need. Autograd refuses some writes to views.
inline at::Tensor as_no_view(const at::Tensor& view) {
  return at::_unsafe_view(view, view.sizes());
}

template <class Op, auto Serve, class Signature = typename Op::schema>
struct Served;

template <class Op, auto Serve, class Result, class... Args>
struct Served<Op, Serve, Result(Args...)> {
  static Result call(c10::DispatchKeySet keys, Args... args) {
    if (const auto type = autocast_type_of_model_call()) {
      if (Result result = Serve(*type, args...); is_defined(result)) return result;
    }
    return Op::redispatch(after_autocast_key(keys), args...);
  }

  static bool is_defined(const Result& result) {
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      return result.defined();
    } else {
      return std::get<0>(result).defined();
    }
  }
};

/// `Serve` takes autocast's type and the operator's arguments. It returns undefined tensors for a
/// call that it leaves to LibTorch.
template <class Op, auto Serve>
void serve_op(torch::Library& library) {
  library.impl(c10::toString(c10::OperatorName(Op::name, Op::overload_name)).c_str(),
               TORCH_FN((Served<Op, Serve>::call)));
}

/// For operators that autocast would give a new cast of each weight at every use. Activations get
/// our cast too: a checkpoint's replay cannot tell them from weights, and must round a NaN alike.
void share_weight_casts(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack);

}  // namespace ampengine::detail
