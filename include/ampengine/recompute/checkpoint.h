#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "ampengine/detail/module_handle.h"
#include "ampengine/detail/tensor_tree.h"

namespace ampengine {
namespace detail {

/// While it lives, this thread's operators keep no tensors for backward. They get them from
/// `replay(arguments)`, which must run the same operators again, and return their first result.
class CheckpointScope {
 public:
  using Replay = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

  /// `module`, which may be null, has its buffers and training mode replayed too.
  CheckpointScope(Replay replay, const std::vector<at::Tensor>& arguments, bool offload,
                  const std::shared_ptr<const torch::nn::Module>& module);
  ~CheckpointScope();
  CheckpointScope(const CheckpointScope&) = delete;
  CheckpointScope& operator=(const CheckpointScope&) = delete;

  /// Call when the function has returned. `result` may be undefined.
  void finish(const at::Tensor& result);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A module's `forward` as a callable.
template <class Module>
struct Forward {
  std::shared_ptr<Module> module;
  auto operator()(auto&... args) const { return module->forward(args...); }
};

template <class T>
concept ModuleReference = std::derived_from<std::remove_reference_t<T>, torch::nn::Module>;
template <class T>
concept ModulePointer = !ModuleReference<T> && std::derived_from<Shared<T>, torch::nn::Module>;

/// The module that `function` is, or null.
template <class Function>
auto module_of(Function& function) {
  if constexpr (ModuleReference<Function>) {
    // Shares ownership if a `shared_ptr` holds the module; else it must outlive backward.
    return std::shared_ptr<Function>(function.weak_from_this().lock(), &function);
  } else if constexpr (ModulePointer<Function&>) {
    return Handle(share(function)).ptr();
  } else {
    return std::shared_ptr<torch::nn::Module>();
  }
}

/// A copy to call. One of ampengine's wrappers stays itself, and so keeps its autocast scope.
template <class Function, class Module>
auto callable_of(Function& function, const std::shared_ptr<Module>& module) {
  constexpr bool kIsWrapper = requires { as_handle(function); };
  if constexpr (ModuleReference<Function> || (ModulePointer<Function&> && !kIsWrapper)) {
    return Forward<Module>{module};
  } else {
    return function;
  }
}

/// Takes the callable and arguments by value, so that one call cannot change the next one's.
template <class Callable, class Arguments>
// NOLINTNEXTLINE(performance-unnecessary-value-param): the call may change them
auto call_afresh(Callable callable, Arguments arguments) {
  return std::apply(callable, arguments);
}

/// An undefined tensor if there is none.
template <class Result>
at::Tensor first_tensor(Result& result) {
  at::Tensor first;
  for_each_tensor(result, [&](const at::Tensor& tensor) {
    if (!first.defined()) first = tensor;
  });
  return first;
}

}  // namespace detail

/// Returns `function(args...)`, but keeps only the arguments for backward, which runs the function
/// again with the same random state and autocast settings.
///
/// `function` and the arguments are copied. **Whatever they refer to must stay alive and unchanged
/// until backward**: capture by value.
///
/// `function` is a callable, or a module, scripted or not, whose buffers are then updated only
/// once. With `activation_offload`, tensor arguments on a GPU wait for backward in pinned host
/// memory.
template <class Function, class... Args>
auto checkpoint(Function&& function, bool activation_offload, Args&&... args) {
  static_assert(!detail::ModuleReference<Function> || std::is_lvalue_reference_v<Function>,
                "checkpoint: the module must live until backward; pass its holder");
  const auto module = detail::module_of(function);
  const auto callable = detail::callable_of(function, module);
  const std::tuple<std::decay_t<Args>...> arguments(std::forward<Args>(args)...);
  if (!c10::GradMode::is_enabled()) return detail::call_afresh(callable, arguments);

  std::vector<at::Tensor> tensors;
  auto hollow = arguments;
  detail::for_each_tensor(
      hollow, [&](at::Tensor& tensor) { tensors.push_back(std::exchange(tensor, {})); });
  const auto replay = [callable, hollow](const std::vector<at::Tensor>& kept) {
    auto filled = hollow;
    std::size_t next = 0;
    detail::for_each_tensor(filled, [&](at::Tensor& tensor) { tensor = kept[next++]; });
    if constexpr (std::is_void_v<decltype(detail::call_afresh(callable, filled))>) {
      detail::call_afresh(callable, std::move(filled));
      return at::Tensor();
    } else {
      auto result = detail::call_afresh(callable, std::move(filled));
      return detail::first_tensor(result);
    }
  };
  detail::CheckpointScope scope(replay, tensors, activation_offload, module);
  if constexpr (std::is_void_v<decltype(detail::call_afresh(callable, arguments))>) {
    detail::call_afresh(callable, arguments);
    scope.finish({});
  } else {
    auto result = detail::call_afresh(callable, arguments);
    scope.finish(detail::first_tensor(result));
    return result;
  }
}

}  // namespace ampengine
