#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/nn/module.h>

#include <memory>
#include <unordered_set>
#include <vector>

namespace ampengine::detail {

/// Warns of a layer that was replaced or added after wrapping, and that the optimizer lacks. What
/// the optimizer lacked from the start is taken to be left out on purpose.
class ModelWatch {
 public:
  explicit ModelWatch(std::shared_ptr<torch::nn::Module> model);

  /// Tells whether a parameter has got a gradient.
  using Reached = c10::function_ref<bool(const at::Tensor&)>;
  /// `parameters` are the optimizer's.
  void after_backward(const std::vector<at::Tensor>& parameters, const at::Tensor& loss,
                      Reached reached);
  [[nodiscard]] bool has_any_of(const std::vector<at::Tensor>& parameters) const;

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void check_registered(const std::vector<at::Tensor>& parameters);
  void check_unregistered(const std::vector<at::Tensor>& parameters, const at::Tensor& loss,
                          Reached reached);

  std::shared_ptr<torch::nn::Module> model_;
  std::vector<WeakTensor> known_;  ///< The model's parameters at the last check, in order.
  std::unordered_set<const void*> seen_without_gradient_;
};

}  // namespace ampengine::detail
