// A thin layer over LibTorch's default autograd engine. It is the only way for C++ to hook saved
// tensors, or to learn that a backward pass begins and ends. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "hooks/backward_graph.h"

namespace ampengine::detail {

/// Gets the graph of a backward pass that is about to run, and must call `run` once.
using PassRunner = void (*)(BackwardGraph& graph, c10::function_ref<void()> run);

/// Puts the layer in place, unless it is there. The work stays with the engine that it replaces.
/// From the first call with a `runner` on, every backward pass goes through that.
void install_engine(PassRunner runner = nullptr);

/// While one lives, the backward passes that this thread starts know their loss's mark on all their
/// threads, and so do the passes inside them.
class PassScope {
 public:
  explicit PassScope(std::shared_ptr<const LossMark> mark);
  /// Null outside any scope.
  static std::shared_ptr<const LossMark> current();

 private:
  c10::DebugInfoGuard guard_;
};

}  // namespace ampengine::detail
