#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "ampengine/amp/amp_model.h"
#include "ampengine/amp/amp_optimizer.h"
#include "ampengine/detail/tensor_tree.h"

namespace ampengine {

struct NaiveAMPOptions {
  /// The weights' type: `kFloat16` or `kBFloat16`.
  c10::ScalarType dtype = c10::kHalf;
  /// Clips the joint L2 norm of the optimizer's gradients. 0: no clipping.
  double clip_grad_norm = 0;
  /// Off: the loss scale stays at `scaler.init_scale`.
  bool dynamic_grad_scale = true;
  /// Logs each change of the loss scale.
  bool verbose = false;
  /// Batches in one update.
  std::int64_t accumulation_steps = 1;
  /// Modules or parameters, named as `named_modules()` and `named_parameters()` name them, whose
  /// weights stay fp32. Those of normalisation layers always do.
  std::vector<std::string> keep_fp32 = {};
  /// Here an unset `growth_interval` is 1000 and an unset `hysteresis` 2.
  GradScalerOptions scaler = {};
  DataParallelOptions data_parallel = {};
  /// Rounds fp32 arguments to `dtype`. Off, they arrive whole, and autocast casts them where it
  /// must.
  bool cast_inputs = false;
  /// `backward` updates each weight as soon as its gradient is whole, and frees the gradient. It
  /// needs a fused optimizer, and excludes clipping, loss scaling, accumulation and several ranks.
  bool update_in_backward = false;
  /// `kInt8`: on the CPU, the model's linear layers multiply in 8 bits, forward and backward.
  std::optional<c10::ScalarType> matmul_dtype = std::nullopt;
};

/// An `AMPOptimizer` that keeps an fp32 master copy of each 16-bit weight, updates that, and rounds
/// it into the weight. A value that the user writes to a weight replaces the master's. In a group
/// with `compact_state`, a bf16 weight has 8 more bits (its remainder) instead of a master.
class NaiveAMPOptimizer : public AMPOptimizer {
 public:
  /// Construct the optimizer before the `NaiveAMPModel`, so that the masters get the unrounded
  /// weights.
  explicit NaiveAMPOptimizer(detail::OptimizerRef optimizer, const NaiveAMPOptions& options = {},
                             std::shared_ptr<torch::nn::Module> model = nullptr);
};

using FP16Optimizer = NaiveAMPOptimizer;

namespace detail {

/// Throws whatever `narrow_weights` would throw.
void check_narrowing(const torch::nn::Module& model, const NaiveAMPOptions& options);
void narrow_weights(torch::nn::Module& model, const NaiveAMPOptions& options);
/// Replaces masters by remainders or shards where that is wanted, before the first step.
void settle_masters(const NaiveAMPOptimizer& optimizer);

/// Casts each distinct tensor once, so that in `f(x, x)` both arguments are still one tensor.
class TensorCaster {
 public:
  TensorCaster(c10::ScalarType from, c10::ScalarType to) : from_(from), to_(to) {}

  /// A copy of `value` with its tensors cast, or `value` itself if it can hold none.
  template <class T>
  decltype(auto) operator()(T&& value) {
    if constexpr (TensorTree<std::decay_t<T>>::kHasTensors) {
      std::decay_t<T> copy = std::forward<T>(value);
      for_each_tensor(copy, [this](at::Tensor& tensor) { cast(tensor); });
      return copy;
    } else {
      return std::forward<T>(value);
    }
  }

 private:
  void cast(at::Tensor& tensor);

  c10::ScalarType from_;
  c10::ScalarType to_;
  std::vector<std::pair<at::Tensor, at::Tensor>> done_;
};

}  // namespace detail

/// A module holder that gives its module 16-bit weights, in place. Its forward runs under autocast,
/// and casts 16-bit results up.
template <class Module>
class NaiveAMPModel : public AMPModel<Module> {
 public:
  /// `module` is a holder or a `shared_ptr`. Of the options, `dtype`, `keep_fp32`, `cast_inputs`
  /// and `matmul_dtype` count.
  template <class Holder>
    requires(!std::derived_from<std::decay_t<Holder>, NaiveAMPModel>)
  explicit NaiveAMPModel(Holder&& module, const NaiveAMPOptions& options = {})
      : AMPModel<Module>(
            detail::share(std::forward<Holder>(module)),
            detail::ForwardMode{.dtype = options.dtype, .matmul_dtype = options.matmul_dtype}),
        dtype_(options.dtype),
        cast_inputs_(options.cast_inputs) {
    detail::narrow_weights(**this, options);
  }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): templates cannot be virtual
  template <class... Args>
  auto forward(Args&&... args) const {
    if constexpr (std::is_void_v<decltype(forward_narrow(std::forward<Args>(args)...))>) {
      forward_narrow(std::forward<Args>(args)...);
    } else {
      return detail::TensorCaster(dtype_, c10::kFloat)(forward_narrow(std::forward<Args>(args)...));
    }
  }

  template <class... Args>
  auto operator()(Args&&... args) const {
    return forward(std::forward<Args>(args)...);
  }

  /// For a TorchScript module's usual `model.forward({x})`.
  c10::IValue forward(std::initializer_list<c10::IValue> arguments) const
    requires std::same_as<Module, detail::ScriptedModule>
  {
    return forward(std::vector(arguments));
  }
  c10::IValue operator()(std::initializer_list<c10::IValue> arguments) const
    requires std::same_as<Module, detail::ScriptedModule>
  {
    return forward(arguments);
  }

  const NaiveAMPModel* operator->() const { return this; }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  template <class... Args>
  auto forward_narrow(Args&&... args) const {
    [[maybe_unused]] detail::TensorCaster down(c10::kFloat, cast_inputs_ ? dtype_ : c10::kFloat);
    if constexpr (requires { this->get()->forward(down(std::forward<Args>(args))...); }) {
      return AMPModel<Module>::forward(down(std::forward<Args>(args))...);
    } else {
      // The module writes to an argument, and would write to the cast copy.
      return AMPModel<Module>::forward(std::forward<Args>(args)...);
    }
  }

  c10::ScalarType dtype_;
  bool cast_inputs_;
};

template <class Holder>
NaiveAMPModel(Holder&&, const NaiveAMPOptions& = {}) -> NaiveAMPModel<detail::Shared<Holder>>;
template <class Module>
NaiveAMPModel(NaiveAMPModel<Module>) -> NaiveAMPModel<Module>;

/// Gives `model` 16-bit weights, in place, and wraps `optimizer` with fp32 masters of them. Both
/// are taken as `initialize` takes them, and the results are used in the same loop.
template <class Model>
std::tuple<NaiveAMPModel<detail::Shared<Model>>, NaiveAMPOptimizer> convert_to_naive_amp(
    Model&& model, detail::OptimizerRef optimizer, const NaiveAMPOptions& options = {}) {
  const detail::Handle<detail::Shared<Model>> module(detail::share(std::forward<Model>(model)));
  detail::check_narrowing(*module, options);
  NaiveAMPOptimizer naive_optimizer(std::move(optimizer), options, module.ptr());
  NaiveAMPModel<detail::Shared<Model>> naive_model(module.ptr(), options);
  detail::settle_masters(naive_optimizer);
  return {std::move(naive_model), std::move(naive_optimizer)};
}

}  // namespace ampengine
