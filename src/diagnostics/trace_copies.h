#pragma once

#include <iosfwd>

#include "ampengine/diagnostics/profiler.h"

namespace ampengine::detail {

/// The host-device copies in a trace from LibTorch's profiler, whose events in memory lack the
/// sizes.
std::map<std::string, TransferProfile> copies_in_trace(std::istream& trace);

}  // namespace ampengine::detail
