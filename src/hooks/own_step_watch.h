// Notices a call of an optimizer's own `step()`, which LibTorch has no hook for. Tested on LibTorch
// 2.11, and built on 2.16.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace ampengine::detail {

/// Calls a function, which may throw, when an optimizer's own `step()` is about to change its first
/// weight. A fused optimizer announces that. For LibTorch's, the in-place operators that they use
/// are watched, and the call stack tells their write from one of the user's.
class OwnStepWatch {
 public:
  OwnStepWatch(const void* optimizer, std::function<void(bool announced)> before_step);
  ~OwnStepWatch();
  OwnStepWatch(const OwnStepWatch&) = delete;
  OwnStepWatch& operator=(const OwnStepWatch&) = delete;

  /// `weight` is the first that one of LibTorch's optimizers would update. Undefined: none.
  void watch(const at::Tensor& weight);

  static void announce_step(const void* optimizer);
  static void announce_write(const at::Tensor& tensor);

 private:
  const void* optimizer_;
  std::function<void(bool announced)> before_step_;
  const void* storage_ = nullptr;
  bool written_by_user_ = false;  ///< Ends the watching, since reading the stack is slow.
};

}  // namespace ampengine::detail
