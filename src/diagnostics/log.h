#pragma once

#include <string>

#include "ampengine/diagnostics/logging.h"

namespace ampengine::detail {

void log(LogLevel level, const std::string& text);

}  // namespace ampengine::detail
