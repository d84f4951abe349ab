#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>

namespace ampengine::detail {

/// Throws `Error` with the parts joined as its message, unless the condition holds.
template <class Error = std::invalid_argument, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    throw Error(std::string(c10::str(parts...)));
  }
}

}  // namespace ampengine::detail
