#include "chat/jinja_values.h"

#include <algorithm>
#include <stdexcept>

namespace gpt::jinja {
namespace {

/// Python's index: a negative one counts from the end.
std::int64_t place_in(const Json& list, const Json& index) {
  return index.get<std::int64_t>() + (index < 0 ? std::ssize(list) : 0);
}

bool contains(const Json& whole, const Json& part) {
  if (whole.is_string()) return as_text(whole).find(part.get<std::string>()) != std::string::npos;
  if (whole.is_object()) return part.is_string() && whole.contains(part);
  return whole.is_array() && std::ranges::find(whole, part) != whole.end();
}

Json call_on_text(const std::string& name, std::string_view text, const std::vector<Json>& all) {
  if (all.size() == 1) {
    if (name == "trim" || name == "strip")
      return without_leading_space(without_trailing_space(text));
    if (name == "lstrip") return without_leading_space(text);
    if (name == "rstrip") return without_trailing_space(text);
    if (name == "length") return decode_utf8(text).size();
    if (name == "string") return text;
  } else if (all.size() == 2) {
    if (name == "startswith") return text.starts_with(all[1].get<std::string>());
    if (name == "endswith") return text.ends_with(all[1].get<std::string>());
  }
  unsupported(name);
}

}  // namespace

void unsupported(const std::string& what) {
  throw std::runtime_error("the chat template uses \"" + excerpt(what) +
                           "\" in a way that this example does not implement");
}

bool is_true(const Json& value) {
  if (value.is_string()) return !as_text(value).empty();
  if (value.is_primitive()) return !value.is_null() && value != false && value != 0;
  return value.is_structured() && !value.empty();
}

std::string as_text(const Json& value) {
  if (value.is_string()) return value;
  if (value.is_discarded()) return "";
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value == true ? "True" : "False";
  if (!value.is_number_integer()) unsupported(value.dump());
  return value.dump();
}

Json item(const Json& object, const Json& key) {
  if (object.is_object()) return contains(object, key) ? object.at(as_text(key)) : undefined();
  if (!key.is_number_integer()) return undefined();
  if (!object.is_array()) unsupported("[" + key.dump() + "]");
  const std::int64_t place = place_in(object, key);
  return place >= 0 && place < std::ssize(object) ? *(object.begin() + place) : undefined();
}

Json slice(const Json& list, const Json& begin, const Json& end) {
  if (!list.is_array()) unsupported("[:]");
  const std::int64_t size = std::ssize(list);
  const std::int64_t first =
      begin.is_null() ? 0 : std::clamp<std::int64_t>(place_in(list, begin), 0, size);
  const std::int64_t last = end.is_null() ? size : std::clamp(place_in(list, end), first, size);
  return Json::array_t(list.begin() + first, list.begin() + last);
}

Json combine(const std::string& operation, const Json& left, const Json& right) {
  if (operation == "==" || operation == "!=") {
    const bool equal = left.is_discarded() ? right.is_discarded() : left == right;
    return equal == (operation == "==");
  }
  if (operation == "in") return contains(right, left);
  if (operation == "~" || (operation == "+" && left.is_string() && right.is_string()))
    return as_text(left) + as_text(right);
  if (operation == "+" && left.is_array() && right.is_array()) {
    Json joined = left;
    joined.insert(joined.end(), right.begin(), right.end());
    return joined;
  }
  if (left.is_number_integer() && right.is_number_integer()) {
    const auto a = left.get<std::int64_t>();
    const auto b = right.get<std::int64_t>();
    if (operation == "<") return a < b;
    if (operation == ">") return a > b;
    if (operation == "<=") return a <= b;
    if (operation == ">=") return a >= b;
    if (operation == "+") return a + b;
    if (operation == "-") return a - b;
    if (operation == "%" && b > 0) return (a % b + b) % b;
  }
  unsupported(operation);
}

Json call(const std::string& name, const std::vector<Json>& arguments) {
  if (arguments.empty()) unsupported(name);
  const Json& first = arguments[0];
  const std::size_t count = arguments.size();
  if (name == "raise_exception")
    throw std::runtime_error("the model's chat template says: " + excerpt(as_text(first)));
  if (name == "namespace" && count == 1 && first.is_object()) return first;
  if (name == "default" && count == 2) return first.is_discarded() ? arguments[1] : first;
  if (name == "length" && count == 1 && first.is_structured()) return first.size();
  if (name == "get" && (count == 2 || count == 3) && first.is_object())
    return first.value(as_text(arguments[1]), count == 3 ? arguments[2] : Json());
  if (first.is_structured()) unsupported(name);
  return call_on_text(name, as_text(first), arguments);
}

bool passes(const std::string& name, const Json& value) {
  if (name == "defined" || name == "undefined") return value.is_discarded() == (name != "defined");
  if (name == "true" || name == "false") return value == (name == "true");
  if (name == "none") return value.is_null();
  if (name == "string") return value.is_string();
  if (name == "mapping") return value.is_object();
  if (name == "iterable") return !value.is_primitive() || value.is_string();
  unsupported("is " + name);
}

}  // namespace gpt::jinja
