// Decides which CPU operations take the fast 16-bit path: those run under an `Autocast` scope, and
// in backward those that were recorded under one.
#pragma once

#include <c10/core/ScalarType.h>

#include "ampengine/amp/autocast.h"

namespace ampengine::detail {

/// Whether this CPU is better off multiplying `dtype` in fp32, for want of a matrix unit for it.
/// AMPENGINE_CPU_16BIT set to "widen" or "native" overrides the answer.
bool cpu_needs_widening(c10::ScalarType dtype);

/// Whether our matrix product kernel is the faster one for `dtype`: with AVX2 or better, wherever
/// widening is needed, and for fp32 on AMD processors, on which LibTorch's MKL is slow.
bool cpu_prefers_own_product(c10::ScalarType dtype);

/// Returns what `leave_widening` needs.
WideningScope enter_widening(bool on);
void leave_widening(const WideningScope& outer) noexcept;

/// Whether the operation that this thread is running belongs to a scope. `differentiable`: one of
/// its operands requires a gradient.
bool in_widening_scope(bool differentiable);

}  // namespace ampengine::detail
