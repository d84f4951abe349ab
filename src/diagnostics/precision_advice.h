#pragma once

#include "ampengine/diagnostics/precision_report.h"

namespace ampengine::detail {

std::vector<std::string> advice_for(const PrecisionReport& report, bool in_fp16);

}  // namespace ampengine::detail
