// The parts of a thread's state that an `Autocast` scope puts back at its end.
#pragma once

namespace ampengine::detail {

/// Whether this thread's forward code takes the CPU's fast 16-bit path, and inside which autograd
/// node, if any, that was decided.
struct WideningScope {
  bool on = false;
  const void* node = nullptr;
};

/// Whether a dispatch key is in this thread's included and excluded sets.
struct KeyState {
  bool included = false;
  bool excluded = false;
};

}  // namespace ampengine::detail
