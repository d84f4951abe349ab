// What a function sees besides its arguments, kept so that it can be run again.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <unordered_set>
#include <vector>

#include "hooks/dispatch.h"
#include "hooks/saved_tensors.h"
#include "hooks/write_watch.h"

namespace ampengine::detail {

/// For messages about a weight that was changed in place.
inline constexpr const char* kMaxNormAdvice =
    ". An Embedding or EmbeddingBag with max_norm changes its weight in each forward: call it "
    "outside the checkpoint";

/// This thread's autocast settings.
class ThreadState {
 public:
  ThreadState();
  /// Runs `work` in the kept state, with gradients on, then goes back to the present one.
  void replay(const std::function<void()>& work) const;

 private:
  AutocastState autocast_;
  bool widening_;
};

/// A module's buffers, training modes and frozen parameters. Parameters' values are only watched.
class ModuleState {
 public:
  /// `module` may be null.
  explicit ModuleState(const std::shared_ptr<const torch::nn::Module>& module);
  /// Call after the forward: frees the copies of large buffers that it did not write to.
  void drop_unwritten();
  /// Runs `work` on the kept state, then puts the present one back.
  void replay(const std::function<void()>& work) const;

 private:
  struct Buffer {
    at::Tensor buffer;
    at::Tensor copy;
    VersionWatch watch;
    const void* storage;
  };
  void add(torch::nn::Module& module, std::unordered_set<const void*>& seen);

  std::shared_ptr<const torch::nn::Module> root_;
  std::function<void()> restore_attributes_;                ///< Only for a TorchScript module.
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;  ///< Parents before children.
  std::vector<Buffer> buffers_;
  std::vector<std::pair<at::Tensor, bool>> trainable_;
  std::vector<VersionWatch> unkept_;
};

}  // namespace ampengine::detail
