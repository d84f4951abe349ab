// The part of Jinja that chat templates use, with the settings of transformers.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/value.h"

namespace ampengine::lm::jinja {

struct Span {
  [[nodiscard]] bool is_empty() const { return begin == end; }

  std::size_t begin = 0;
  std::size_t end = 0;
};

struct Output {
  std::string text;
  /// For each dict that a `for` loop went over, the longest stretch of `text` that one pass of a
  /// loop wrote for it. That tells which text belongs to which message.
  std::unordered_map<const Value::Dict*, Span> written_for;
};

/// `date` is what `strftime_now` writes, as YYYY-MM-DD; if it is empty, there is no such function.
/// It throws `std::runtime_error` where the template raises an error, uses what is not implemented,
/// or takes far longer than any real template would.
using Template = std::function<Output(const Value::Dict& variables, const std::string& date)>;

Template compile(std::string_view source);

}  // namespace ampengine::lm::jinja
