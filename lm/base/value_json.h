// `Value` to and from JSON.
#pragma once

#include <functional>
#include <istream>
#include <optional>

#include "base/value.h"

namespace ampengine::lm {

using UseValue = std::function<void(const Value&)>;

/// These two throw `std::runtime_error`, with the parser's reason, for what is not JSON.
Value parse_value(std::string_view text);
/// Reads one value. If it is an array, `use` gets each of its items, and no more than one is held.
void parse_items(std::istream& stream, const UseValue& use);

/// The arguments of Python's `json.dumps`.
struct JsonStyle {
  std::optional<std::string> indent = std::nullopt;
  std::string after_item = ", ";
  std::string after_key = ": ";
  bool ensure_ascii = false;
  bool sort_keys = false;
};
std::string to_json(const Value& value, const JsonStyle& style = {});

}  // namespace ampengine::lm
