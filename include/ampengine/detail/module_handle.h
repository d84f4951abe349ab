#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "ampengine/detail/cxx20.h"
#include "ampengine/detail/scripted_module.h"

namespace ampengine::detail {

template <class T>
class Handle;
template <class T>
void as_handle(const Handle<T>&);

/// The `shared_ptr` in a module holder, a wrapper or a `shared_ptr`, or a new one to a TorchScript
/// module or a copy of a callable.
template <class T>
auto share(T&& value) {
  using Plain = std::decay_t<T>;
  if constexpr (std::is_base_of_v<torch::detail::ModuleHolderIndicator, Plain>) {
    using Pointer = std::shared_ptr<typename Plain::ContainedType>;
    return value.is_empty() ? Pointer() : value.ptr();
  } else if constexpr (std::is_same_v<Plain, torch::jit::Module>) {
    return std::make_shared<ScriptedModule>(value);
  } else if constexpr (std::is_same_v<Plain, std::shared_ptr<torch::jit::Module>>) {
    return value ? std::make_shared<ScriptedModule>(*value) : nullptr;
  } else if constexpr (requires { as_handle(value); }) {
    if constexpr (std::is_same_v<decltype(value.get()), ScriptedModule*>) value.get()->refresh();
    return value.ptr();
  } else if constexpr (requires { value.use_count(); }) {
    return Plain(std::forward<T>(value));
  } else {
    static_assert(!std::derived_from<Plain, torch::nn::Module>,
                  "ampengine: pass a module by its holder or by a shared_ptr");
    return std::make_shared<Plain>(std::forward<T>(value));
  }
}

template <class T>
using Shared = typename decltype(share(std::declval<T>()))::element_type;

/// Owns the wrapped module or callable.
template <class T>
class Handle {
 public:
  explicit Handle(std::shared_ptr<T> wrapped) : wrapped_(std::move(wrapped)) {
    if (!wrapped_) {
      throw std::invalid_argument(
          "ampengine: the model or criterion is an empty holder or a null pointer; construct it "
          "first");
    }
  }

  /// The wrapped object, for its own members. Calls made through these run without autocast.
  [[nodiscard]] T& operator*() const { return *wrapped_; }
  [[nodiscard]] T* get() const { return wrapped_.get(); }
  [[nodiscard]] const std::shared_ptr<T>& ptr() const { return wrapped_; }

 private:
  std::shared_ptr<T> wrapped_;
};

// NOLINTBEGIN(google-explicit-constructor): converting is this type's purpose
/// A module, a holder, a `shared_ptr`, a TorchScript module or one of ampengine's wrappers.
struct ModuleRef {
  ModuleRef(const torch::nn::Module& model) : module(&model) {}
  template <class Holder>
    requires requires(const Holder& holder) {
      { holder.get() } -> std::convertible_to<const torch::nn::Module*>;
    }
  ModuleRef(const Holder& holder) : module(Handle(share(holder)).get()) {}
  template <class Script>
    requires std::same_as<Script, torch::jit::Module> ||
                 std::same_as<Script, std::shared_ptr<torch::jit::Module>>
  ModuleRef(const Script& script) : owned(Handle(share(script)).ptr()), module(owned.get()) {}

  std::shared_ptr<const torch::nn::Module> owned;  ///< Null unless it is a TorchScript module.
  const torch::nn::Module* module;
};
// NOLINTEND(google-explicit-constructor)

/// Adds `torch::nn::Module`'s methods, which act on the wrapped module.
template <class T>
class ModuleHandle : public Handle<T> {
 public:
  using Handle<T>::Handle;

  // NOLINTNEXTLINE(google-explicit-constructor): it stands in for the module
  operator torch::nn::Module&() const { return **this; }

  [[nodiscard]] auto parameters(bool recurse = true) const { return base().parameters(recurse); }
  [[nodiscard]] auto named_parameters(bool recurse = true) const {
    return base().named_parameters(recurse);
  }
  [[nodiscard]] auto buffers(bool recurse = true) const { return base().buffers(recurse); }
  [[nodiscard]] auto named_buffers(bool recurse = true) const {
    return base().named_buffers(recurse);
  }
  [[nodiscard]] auto modules(bool include_self = true) const {
    return base().modules(include_self);
  }
  [[nodiscard]] auto named_modules(const std::string& prefix = {}, bool include_self = true) const {
    return base().named_modules(prefix, include_self);
  }
  [[nodiscard]] auto children() const { return base().children(); }
  [[nodiscard]] auto named_children() const { return base().named_children(); }
  [[nodiscard]] const std::string& name() const { return base().name(); }
  [[nodiscard]] bool is_training() const { return base().is_training(); }

  void train(bool on = true) const { base().train(on); }
  void eval() const { base().eval(); }
  void zero_grad(bool set_to_none = true) const { base().zero_grad(set_to_none); }
  template <class... Args>
  void to(Args&&... args) const {
    base().to(std::forward<Args>(args)...);
  }

  template <class... Args>
  void apply(Args&&... args) const {
    base().apply(std::forward<Args>(args)...);
  }
  void save(torch::serialize::OutputArchive& archive) const { base().save(archive); }
  void load(torch::serialize::InputArchive& archive) const { base().load(archive); }

  friend std::ostream& operator<<(std::ostream& stream, const ModuleHandle& handle) {
    return stream << handle.base();
  }

  // For torch::save and torch::load.
  friend torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                     const ModuleHandle& handle) {
    handle.base().save(archive);
    return archive;
  }
  friend torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                    const ModuleHandle& handle) {
    handle.base().load(archive);
    return archive;
  }

 private:
  [[nodiscard]] torch::nn::Module& base() const { return **this; }
};

}  // namespace ampengine::detail
