#pragma once

#include <string>
#include <vector>

#include "ampengine/diagnostics/precision_report.h"

namespace ampengine::detail {

/// The sentences that end a precision report.
std::vector<std::string> advice_for(const PrecisionReport& report, bool in_fp16);

}  // namespace ampengine::detail
