// Takes over how autograd keeps the tensors that backward needs.
#pragma once

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <functional>
#include <memory>

namespace ampengine::detail {

/// Keeps one tensor: autograd calls `call_pack_hook` once, and `call_unpack_hook` for each use.
using Keeper = torch::autograd::SavedVariableHooks;

/// While it lives, each tensor that this thread's forward code saves goes to a keeper from `make`.
class KeeperScope {
 public:
  explicit KeeperScope(std::function<std::unique_ptr<Keeper>()> make);
  ~KeeperScope();
  KeeperScope(const KeeperScope&) = delete;
  KeeperScope& operator=(const KeeperScope&) = delete;

  /// A keeper from this thread's innermost scope, or null.
  static std::unique_ptr<Keeper> next();

 private:
  std::function<std::unique_ptr<Keeper>()> make_;
  const void* node_;
  const KeeperScope* outer_;
};

/// Notices writes to a tensor without keeping its memory. Autograd leaves that check to keepers.
class WriteWatch {
 public:
  explicit WriteWatch(const at::Tensor& tensor);
  [[nodiscard]] bool written() const;
  /// Hides the writes since construction, for a caller that has undone them.
  void rewind();

 private:
  c10::VariableVersion counter_;
  std::uint32_t version_;
};

/// Keeps the tensor as it is or, with `offload`, in pinned host memory if it is on a GPU.
std::unique_ptr<Keeper> make_plain_keeper(bool offload);

}  // namespace ampengine::detail
