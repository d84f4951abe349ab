// Python's operators and conversions, as Jinja applies them.
#pragma once

#include "chat/jinja_context.h"

namespace ampengine::lm::jinja {

/// Python's `str()`. An undefined value gives no text.
std::string as_text(const Value& value);
/// These two throw for a value of another type.
const std::string& text_of(const Value& value);
std::int64_t integer_of(const Value& value);

/// What a loop over it gets: a list's items, a dict's keys or a text's characters.
Value items_of(const Value& value, Context& context);

/// `object[key]` or `object.key`.
Value item(const Value& object, const Value& key, Context& context);
/// `object[begin:end:step]`, where those that are left out are undefined or none.
Value slice(const Value& object, const Value& begin, const Value& end, const Value& step,
            Context& context);
/// Arithmetic, comparison, `~` and `in`.
Value combine(std::string_view operation, const Value& left, const Value& right, Context& context);

}  // namespace ampengine::lm::jinja
