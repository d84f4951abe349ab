// Jinja's operations on values, which are JSON's and one more for what is undefined.
#pragma once

#include <string>
#include <vector>

#include "run/json_file.h"

namespace gpt::jinja {

inline Json undefined() { return Json::value_t::discarded; }

[[noreturn]] void unsupported(const std::string& what);

bool is_true(const Json& value);
std::string as_text(const Json& value);

/// `object[key]` or `object.key`.
Json item(const Json& object, const Json& key);
/// `list[begin:end]`. A bound may be null.
Json slice(const Json& list, const Json& begin, const Json& end);
/// Arithmetic, comparison, `~` and `in`.
Json combine(const std::string& operation, const Json& left, const Json& right);
/// A filter or method, with its object as the first argument, or a function.
Json call(const std::string& name, const std::vector<Json>& arguments);
/// `value is name`.
bool passes(const std::string& name, const Json& value);

}  // namespace gpt::jinja
