#pragma once

#include <torch/nn/module.h>

namespace ampengine::detail {

/// A `torch::nn::Module` that lists the tensors of a model of another kind: TorchScript's or
/// Python's. Such a model can replace its tensors at any time.
class MirrorModule : public torch::nn::Module {
 public:
  /// Registers the tensors and submodules that the model has now.
  virtual void refresh() = 0;
};

inline void refresh_if_mirror(const torch::nn::Module* module) {
  if (const auto* mirror = dynamic_cast<const MirrorModule*>(module))
    const_cast<MirrorModule*>(mirror)->refresh();
}

}  // namespace ampengine::detail
