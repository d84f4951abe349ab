#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace ampengine {

enum class LogLevel : std::uint8_t { kDebug, kInfo, kWarning, kError };

using Logger = std::function<void(LogLevel level, const std::string& text)>;

/// Sends the library's messages, of every level, to `logger`. An empty one restores the default,
/// which prints all but kDebug on standard error. Only messages that were asked for are kInfo.
void set_logger(Logger logger);

namespace detail {
void log(LogLevel level, const std::string& text);
}

}  // namespace ampengine
