// A TorchScript module as a `torch::nn::Module`, which is what the rest of ampengine works on.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "ampengine/detail/mirror_module.h"

namespace torch::jit {
struct Module;
}

namespace ampengine::detail {

/// It has the script's own parameter and buffer tensors, under the same names.
///
/// Its forward runs the script's operators one by one, as Python would run the original. The graph
/// optimiser would change what a block saves for backward between one call and the next.
class ScriptedModule : public MirrorModule {
 public:
  using Arguments = std::vector<c10::IValue>;

  explicit ScriptedModule(const torch::jit::Module& script);
  ~ScriptedModule() override;

  c10::IValue forward(Arguments arguments);
  template <class... Args>
  c10::IValue forward(Args&&... args) {
    return forward(arguments_of(std::forward<Args>(args)...));
  }

  template <class... Args>
  static Arguments arguments_of(Args&&... args) {
    if constexpr (sizeof...(Args) == 1 && (std::is_same_v<std::decay_t<Args>, Arguments> && ...)) {
      return Arguments(std::forward<Args>(args)...);
    } else {
      return {c10::IValue(std::forward<Args>(args))...};
    }
  }

  /// Returns the function that gives all of the script's attributes the values that they have now.
  std::function<void()> save_attributes();
  void refresh() final;

  void train(bool on = true) override;
  [[nodiscard]] bool is_training() const noexcept override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A copy of `value` in which `use` has had each tensor, at any depth in tuples, lists and dicts.
c10::IValue with_each_tensor(const c10::IValue& value, const std::function<void(at::Tensor&)>& use);

}  // namespace ampengine::detail
