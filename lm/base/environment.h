#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace ampengine::lm {

/// An environment variable. An empty one counts as unset.
inline std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? std::optional<std::string>(value) : std::nullopt;
}

}  // namespace ampengine::lm
