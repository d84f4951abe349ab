// Jinja's filters, tests and functions, and the methods of Python's texts and dicts.
#pragma once

#include <optional>

#include "chat/jinja_context.h"

namespace ampengine::lm::jinja {

/// `value | name(...)`, or `value.name(...)`. No name means one thing as a filter and another as a
/// method, so the two share one table.
Value apply(const std::string& name, const Arguments& arguments, Context& context);
/// The part of that table which is for texts. Unset for another name.
std::optional<Value> apply_to_text(const std::string& name, const Arguments& arguments);

/// `value is name(...)`.
bool passes(const std::string& name, const Arguments& arguments, Context& context);
/// A macro of the template, or else one of Jinja's or transformers' functions.
Value call(const std::string& name, const Arguments& arguments, Context& context);

}  // namespace ampengine::lm::jinja
