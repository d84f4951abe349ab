#pragma once

#include <string>

#include "ampengine/base/logging.h"

namespace ampengine::detail {

/// For the default logger's lines.
void set_log_rank(int rank);

/// A message that the user asked for. Its level is kInfo, and the default logger prints it.
inline void announce(const std::string& text) { log(LogLevel::kInfo, text); }

}  // namespace ampengine::detail
