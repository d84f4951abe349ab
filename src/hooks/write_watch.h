// Notices writes to a tensor. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace ampengine::detail {

/// Of the values of a strided tensor on the CPU.
std::uint64_t checksum_of(const at::Tensor& tensor);

/// Notices the writes that autograd counts, without keeping the tensor's memory alive.
class VersionWatch {
 public:
  explicit VersionWatch(const at::Tensor& tensor);
  [[nodiscard]] bool written() const;
  /// Hides the writes since construction, for a caller that has undone them.
  void rewind();

 private:
  c10::VariableVersion counter_;
  std::uint32_t version_;
};

/// Remembers which tensor a parameter's gradient is, if any, without keeping its memory alive.
class GradientMark {
 public:
  explicit GradientMark(const at::Tensor& parameter);

  [[nodiscard]] const at::Tensor& parameter() const { return parameter_; }
  [[nodiscard]] bool same_tensor() const {
    return parameter_.grad().unsafeGetTensorImpl() == gradient_._unsafe_get_target();
  }
  [[nodiscard]] bool unchanged() const { return same_tensor() && !version_.written(); }

 private:
  at::Tensor parameter_;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> gradient_;
  VersionWatch version_;
};

/// One for each parameter that has a gradient.
std::vector<GradientMark> mark_gradients(const std::vector<at::Tensor>& parameters);

/// Also notices writes through `data()`, such as those of LibTorch's `clip_grad_norm_` and `SGD`,
/// which autograd does not count. It never waits for a GPU.
class WriteWatch {
 public:
  /// `tensor` may be undefined. On the CPU only a change of its values counts, unless `any_write`.
  explicit WriteWatch(at::Tensor tensor, bool any_write = false);
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

  /// Whether `present` is another tensor than the watched one, or that one was written to.
  [[nodiscard]] bool differs_from(const at::Tensor& present) const;

 private:
  at::Tensor tensor_;
  std::optional<VersionWatch> version_;
  std::optional<std::uint64_t> checksum_;
  c10::Storage marked_;
};

}  // namespace ampengine::detail
