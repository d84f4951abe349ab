#pragma once

#include <c10/util/StringUtil.h>

#include <locale>
#include <sstream>
#include <stdexcept>

namespace ampengine::detail {

/// As `c10::str`, whatever the global locale, which could turn 1000 into "1,000". For names.
template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return std::move(text).str();
}

/// Throws `Error` with the parts joined as its message, unless the condition holds.
template <class Error = std::invalid_argument, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    throw Error(std::string(c10::str(parts...)));
  }
}

}  // namespace ampengine::detail
