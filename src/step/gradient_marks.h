#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "hooks/write_watch.h"

namespace ampengine::detail {

/// Remembers a parameter's gradient, without keeping its memory alive.
class GradientMark {
 public:
  /// The parameter must have a gradient.
  explicit GradientMark(const at::Tensor& parameter)
      : parameter_(parameter),
        gradient_(parameter.grad().getIntrusivePtr()),
        version_(parameter.grad()) {}

  [[nodiscard]] const at::Tensor& parameter() const { return parameter_; }
  /// Whether the parameter still has the same gradient tensor, whatever its values.
  [[nodiscard]] bool same_tensor() const {
    return parameter_.grad().unsafeGetTensorImpl() == gradient_._unsafe_get_target();
  }
  [[nodiscard]] bool unchanged() const { return same_tensor() && !version_.written(); }
  /// Whether the present gradient has an element that is not 0. Waits for the GPU.
  [[nodiscard]] bool has_values() const {
    const at::Tensor& grad = parameter_.grad();
    return grad.defined() && grad.to_dense().any().item<bool>();
  }

 private:
  at::Tensor parameter_;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> gradient_;
  VersionWatch version_;
};

/// One for each parameter that has a gradient.
inline std::vector<GradientMark> mark_gradients(const std::vector<at::Tensor>& parameters) {
  std::vector<GradientMark> marks;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) marks.emplace_back(parameter);
  }
  return marks;
}

}  // namespace ampengine::detail
