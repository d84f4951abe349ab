// This thread's state in TorchScript. Tested on LibTorch 2.11, and built on 2.16.
#pragma once

namespace ampengine::detail {

/// Whether a scripted model is running that computes the same whatever its tensors' strides are.
bool may_use_channels_last();

/// While it lives, a script that this thread calls keeps the plan that it has, or gets a plain one.
class NoGraphOptimiser {
 public:
  NoGraphOptimiser();
  ~NoGraphOptimiser();
  NoGraphOptimiser(const NoGraphOptimiser&) = delete;
  NoGraphOptimiser& operator=(const NoGraphOptimiser&) = delete;

 private:
  bool was_on_;
};

}  // namespace ampengine::detail
