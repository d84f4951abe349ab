#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "ampengine/amp/forward_scope.h"
#include "ampengine/detail/module_handle.h"

namespace ampengine {

/// A module holder whose forward runs under autocast, on the device of the module's parameters.
/// `*model` is the module itself.
template <class Module>
class AMPModel : public detail::ModuleHandle<Module> {
 public:
  /// `module` is a holder, a `shared_ptr` or a `torch::jit::Module`. `kFloat32` or `std::nullopt`
  /// turns autocast off.
  template <class Holder>
    requires(!std::derived_from<std::decay_t<Holder>, AMPModel>)
  explicit AMPModel(Holder&& module, std::optional<c10::ScalarType> dtype = c10::kHalf)
      : AMPModel(detail::share(std::forward<Holder>(module)),
                 detail::ForwardMode{.dtype = detail::checked_precision(dtype, "AMPModel")}) {}

  AMPModel(std::shared_ptr<Module> module, const detail::ForwardMode& mode)
      : detail::ModuleHandle<Module>(std::move(module)),
        mode_(mode),
        watch_(detail::watch_buffers(this->ptr())) {}

  template <class... Args>
  decltype(auto) forward(Args&&... args) const {
    detail::note_forward(*watch_);
    const detail::AutocastScopes scopes(
        detail::device_types(this->get(), {detail::if_tensor(args)...}), mode_);
    return this->get()->forward(std::forward<Args>(args)...);
  }

  template <class... Args>
  decltype(auto) operator()(Args&&... args) const {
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

  const AMPModel* operator->() const { return this; }

 private:
  detail::ForwardMode mode_;
  std::shared_ptr<detail::BufferWatch> watch_;
};

template <class Holder>
AMPModel(Holder&&, std::optional<c10::ScalarType> = {}) -> AMPModel<detail::Shared<Holder>>;
template <class Module>
AMPModel(AMPModel<Module>) -> AMPModel<Module>;

}  // namespace ampengine
