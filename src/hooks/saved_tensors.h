// Takes over how autograd keeps the tensors that backward needs. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <functional>
#include <memory>

namespace ampengine::detail {

/// Keeps one tensor: autograd calls `call_pack_hook` once, and `call_unpack_hook` for each use.
using SavedTensorHooks = torch::autograd::SavedVariableHooks;

/// While it lives, each tensor that this thread's forward code saves gets hooks from `make`.
class SavedTensorHooksScope {
 public:
  explicit SavedTensorHooksScope(std::function<std::unique_ptr<SavedTensorHooks>()> make);
  ~SavedTensorHooksScope();
  SavedTensorHooksScope(const SavedTensorHooksScope&) = delete;
  SavedTensorHooksScope& operator=(const SavedTensorHooksScope&) = delete;

  /// Hooks from this thread's innermost scope, or null.
  static std::unique_ptr<SavedTensorHooks> next();

 private:
  std::function<std::unique_ptr<SavedTensorHooks>()> make_;
  const void* node_;
  const SavedTensorHooksScope* outer_;
};

/// Keeps the tensor as it is or, with `offload`, in pinned host memory if it is on a GPU.
std::unique_ptr<SavedTensorHooks> make_plain_hooks(bool offload);

}  // namespace ampengine::detail
