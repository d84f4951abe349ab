#include "chat/jinja_values.h"

#include <cmath>
#include <optional>

#include "base/value_json.h"

namespace ampengine::lm::jinja {
namespace {

[[noreturn]] void refuse_type(const Value& value, const char* wanted) {
  throw std::runtime_error((value.is_defined() ? excerpt(to_json(value)) : "an undefined value") +
                           " is used as " + wanted);
}

std::string quoted_as_python(std::string_view text) {
  const bool has_single = text.find('\'') != std::string_view::npos;
  const char quote = has_single && text.find('"') == std::string_view::npos ? '"' : '\'';
  std::string out(1, quote);
  for (const char c : text) {
    const std::size_t control = std::string_view("\n\r\t").find(c);
    if (c == quote || c == '\\' || control != std::string_view::npos) out += '\\';
    out += control != std::string_view::npos ? "nrt"[control] : c;
  }
  return out + quote;
}

/// Python's `repr()`.
std::string as_literal(const Value& value) {
  return value.text() != nullptr ? quoted_as_python(*value.text()) : as_text(value);
}

std::optional<double> number_of(const Value& value) {
  if (value.flag() != nullptr) return *value.flag() ? 1 : 0;
  if (value.integer() != nullptr) return static_cast<double>(*value.integer());
  return value.real() != nullptr ? std::optional(*value.real()) : std::nullopt;
}

bool are_equal(const Value& a, const Value& b, Context& context) {
  context.spend(a.text() != nullptr ? std::min(a.bytes(), b.bytes()) : 0);
  if (a.text() != nullptr && b.text() != nullptr) return *a.text() == *b.text();
  if (a.list() != nullptr && b.list() != nullptr) {
    return std::ranges::equal(*a.list(), *b.list(), [&](const Value& x, const Value& y) {
      return are_equal(x, y, context);
    });
  }
  if (a.dict() != nullptr && b.dict() != nullptr) {
    return a.dict()->size() == b.dict()->size() &&
           std::ranges::all_of(*a.dict(), [&](const auto& each) {
             return are_equal(each.second, item(b, each.first, context), context);
           });
  }
  if (number_of(a) || number_of(b)) return number_of(a) == number_of(b);
  return !a.is_given() && !b.is_given() && a.is_none() == b.is_none();
}

bool holds(const Value& whole, const Value& part, Context& context) {
  if (whole.dict() != nullptr) return item(whole, part, context).is_defined();
  if (whole.text() != nullptr) {
    context.spend(whole.bytes() * (1 + part.bytes() / Context::kStep));
    return whole.text()->find(text_of(part)) != std::string::npos;
  }
  const Value items = items_of(whole, context);
  return std::ranges::any_of(*items.list(),
                             [&](const Value& each) { return are_equal(each, part, context); });
}

template <class T>
std::optional<bool> compared(std::string_view operation, const T& a, const T& b) {
  if (operation == "<" || operation == ">=") return (a < b) == (operation == "<");
  if (operation == ">" || operation == "<=") return (a > b) == (operation == ">");
  return std::nullopt;
}

/// Integers are worked out in fp64, which holds them exactly up to 2^53.
Value arithmetic(std::string_view operation, double a, double b, bool are_whole) {
  if (const auto truth = compared(operation, a, b)) return *truth;
  const double result = operation == "+"    ? a + b
                        : operation == "-"  ? a - b
                        : operation == "*"  ? a * b
                        : operation == "/"  ? a / b
                        : operation == "//" ? std::floor(a / b)
                        : operation == "%"  ? a - b * std::floor(a / b)
                                            : std::pow(a, b);
  if (!(std::abs(result) < 0x1p53))
    throw std::runtime_error("it divides by zero, or a number grows too large");
  if (!are_whole || operation == "/" || result != std::floor(result)) return result;
  return static_cast<std::int64_t>(result);
}

template <class Sequence>
Value repeated(const Sequence& once, std::size_t bytes, std::int64_t times, Context& context) {
  const auto count = static_cast<std::size_t>(std::clamp<std::int64_t>(times, 0, 1 << 30));
  context.spend(count * bytes);
  Sequence all;
  for (std::size_t i = 0; i < count; ++i) all.insert(all.end(), once.begin(), once.end());
  return all;
}

}  // namespace

std::string as_text(const Value& value) {
  if (value.text() != nullptr) return *value.text();
  if (!value.is_given()) return value.is_none() ? "None" : "";
  if (value.flag() != nullptr) return *value.flag() ? "True" : "False";
  std::string out;
  if (value.list() != nullptr) {
    for (const Value& each : *value.list()) out.append(out.empty() ? "" : ", ") += as_literal(each);
    if (!value.is_tuple()) return "[" + out + "]";
    return "(" + out + (value.list()->size() == 1 ? ",)" : ")");
  }
  if (value.dict() == nullptr) return to_json(value);
  for (const auto& [key, each] : *value.dict())
    out.append(out.empty() ? "" : ", ") += quoted_as_python(key) + ": " + as_literal(each);
  return "{" + out + "}";
}

const std::string& text_of(const Value& value) {
  if (value.text() == nullptr) refuse_type(value, "a text");
  return *value.text();
}

std::int64_t integer_of(const Value& value) {
  if (value.integer() == nullptr) refuse_type(value, "an integer");
  return *value.integer();
}

Value items_of(const Value& value, Context& context) {
  if (value.list() != nullptr) return value;
  Value::List items;
  if (value.dict() != nullptr) {
    context.spend(value.dict()->size() * Context::kStep);
    for (const auto& each : *value.dict()) items.emplace_back(each.first);
  } else if (value.text() != nullptr) {
    context.spend(value.bytes() * Context::kStep);
    for (std::string_view rest = *value.text(); !rest.empty();)
      items.emplace_back(take_character(rest));
  } else if (value.is_defined()) {
    refuse_type(value, "a list");
  }
  return items;
}

Value item(const Value& object, const Value& key, Context& context) {
  context.spend(object.dict() != nullptr ? 4 * object.dict()->size() : 0);
  if (key.text() != nullptr) return object[*key.text()];
  if (key.integer() == nullptr || (object.list() == nullptr && object.text() == nullptr)) return {};
  const Value items = items_of(object, context);
  const std::int64_t size = std::ssize(*items.list());
  const std::int64_t place = *key.integer() + (*key.integer() < 0 ? size : 0);
  return place >= 0 && place < size ? *(items.list()->begin() + place) : Value();
}

Value slice(const Value& object, const Value& begin, const Value& end, const Value& step,
            Context& context) {
  const Value items = items_of(object, context);
  const std::int64_t size = std::ssize(*items.list());
  const std::int64_t stride = step.is_given() ? std::min(integer_of(step), size + 1) : 1;
  if (stride == 0) throw std::runtime_error("a slice has the step 0");
  const std::int64_t first = stride > 0 ? 0 : -1;
  const auto place = [&](const Value& bound, bool is_low) {
    if (!bound.is_given()) return is_low ? first : first + size;
    return std::clamp(integer_of(bound) + (integer_of(bound) < 0 ? size : 0), first, first + size);
  };
  Value::List taken;
  std::string text;
  const std::int64_t last = place(end, stride < 0);
  for (auto i = place(begin, stride > 0); stride > 0 ? i < last : i > last; i += stride) {
    const Value& each = *(items.list()->begin() + i);
    context.spend(0);
    object.text() != nullptr ? void(text += *each.text()) : taken.push_back(each);
  }
  return object.text() != nullptr ? Value(text) : Value(taken);
}

Value combine(std::string_view operation, const Value& left, const Value& right, Context& context) {
  if (operation == "==" || operation == "!=")
    return are_equal(left, right, context) == (operation == "==");
  if (operation == "in") return holds(right, left, context);
  if (const auto a = number_of(left), b = number_of(right); a && b && operation != "~") {
    context.spend(0);
    return arithmetic(operation, *a, *b, left.real() == nullptr && right.real() == nullptr);
  }
  if (operation == "+" && left.list() != nullptr && right.list() != nullptr) {
    context.spend(sizeof(Value) * (left.list()->size() + right.list()->size()));
    Value::List joined = *left.list();
    joined.insert(joined.end(), right.list()->begin(), right.list()->end());
    return joined;
  }
  if (operation == "*" && left.integer() != nullptr && right.text() != nullptr)
    return repeated(*right.text(), right.bytes(), *left.integer(), context);
  if (operation == "*" && left.list() != nullptr)
    return repeated(*left.list(), 8 * left.bytes(), integer_of(right), context);
  if (operation == "*") return repeated(text_of(left), left.bytes(), integer_of(right), context);
  context.spend(left.bytes() + right.bytes());
  if (operation == "~") return as_text(left) + as_text(right);
  if (operation == "+") return text_of(left) + text_of(right);
  if (const auto truth = compared(operation, text_of(left), text_of(right))) return *truth;
  unsupported(operation);
}

}  // namespace ampengine::lm::jinja
