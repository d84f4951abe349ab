// Decides which CPU operations take the fast 16-bit path: those run under an `Autocast` scope, and
// in backward those that were recorded under one. Tested on LibTorch 2.11 and 2.16.
#pragma once

#include "ampengine/detail/thread_state.h"

namespace torch::autograd {
struct Node;
}

namespace ampengine::detail {

/// Returns what `leave_widening` needs.
WideningScope enter_widening(bool on);
void leave_widening(const WideningScope& outer) noexcept;

/// Whether the operation that this thread is running belongs to a scope. `differentiable`: one of
/// its operands requires a gradient.
bool in_widening_scope(bool differentiable);

bool was_made_in_scope(const torch::autograd::Node& node);

/// Whether this thread is running a backward formula, as opposed to a model's forward or an
/// activation checkpoint's replay of it.
bool in_backward_formula();

}  // namespace ampengine::detail
