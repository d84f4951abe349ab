#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "ampengine/amp/forward_scope.h"
#include "ampengine/detail/module_handle.h"

namespace ampengine {
namespace detail {
template <class T>
using CriterionHandle =
    std::conditional_t<std::derived_from<T, torch::nn::Module>, ModuleHandle<T>, Handle<T>>;
}

/// A loss that runs under autocast. If the loss is a module, `->` reaches its members.
template <class Criterion>
class AMPCriterion : public detail::CriterionHandle<Criterion> {
 public:
  /// `criterion` is a module holder, a `shared_ptr` or a callable, which is copied. The device is
  /// that of `model`'s parameters or, without one, of the tensor arguments.
  template <class Holder>
    requires(!std::derived_from<std::decay_t<Holder>, AMPCriterion>)
  explicit AMPCriterion(Holder&& criterion, std::optional<c10::ScalarType> dtype = c10::kHalf,
                        std::shared_ptr<torch::nn::Module> model = nullptr,
                        const AutocastOptions& options = {})
      : AMPCriterion(detail::share(std::forward<Holder>(criterion)),
                     detail::ForwardMode{.dtype = detail::checked_precision(dtype, "AMPCriterion"),
                                         .matmul_dtype = options.matmul_dtype},
                     std::move(model)) {}

  AMPCriterion(std::shared_ptr<Criterion> criterion, const detail::ForwardMode& mode,
               std::shared_ptr<torch::nn::Module> model)
      : detail::CriterionHandle<Criterion>(std::move(criterion)),
        mode_(mode),
        model_(std::move(model)) {}

  template <class... Args>
  decltype(auto) forward(Args&&... args) const {
    const detail::AutocastScopes scopes(
        detail::device_types(model_.get(), {detail::if_tensor(args)...}), mode_);
    if constexpr (std::derived_from<Criterion, torch::nn::Module>) {
      return this->get()->forward(std::forward<Args>(args)...);
    } else {
      return (**this)(std::forward<Args>(args)...);
    }
  }

  template <class... Args>
  decltype(auto) operator()(Args&&... args) const {
    return forward(std::forward<Args>(args)...);
  }

  const AMPCriterion* operator->() const { return this; }

 private:
  detail::ForwardMode mode_;
  std::shared_ptr<torch::nn::Module> model_;
};

template <class Holder>
AMPCriterion(Holder&&, std::optional<c10::ScalarType> = {}, std::shared_ptr<torch::nn::Module> = {},
             const AutocastOptions& = {}) -> AMPCriterion<detail::Shared<Holder>>;
template <class Criterion>
AMPCriterion(AMPCriterion<Criterion>) -> AMPCriterion<Criterion>;

}  // namespace ampengine
