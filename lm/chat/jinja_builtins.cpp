#include "chat/jinja_builtins.h"

#include <array>
#include <charconv>
#include <ctime>
#include <list>

#include "base/value_json.h"
#include "chat/jinja_values.h"

namespace ampengine::lm::jinja {
namespace {

Value json_of(const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments.get(1, "ensure_ascii").is_true(),
                  .sort_keys = arguments.get(4, "sort_keys").is_true()};
  if (const Value indent = arguments.get(2, "indent"); indent.is_given()) {
    style.indent = std::string(std::clamp(integer_of(indent), 0L, 1024L), ' ');
    style.after_item = ",";
  }
  if (const Value pair = arguments.get(3, "separators"); pair.list() != nullptr) {
    if (pair.list()->size() != 2) unsupported("separators");
    style.after_item = text_of(pair.list()->front());
    style.after_key = text_of(pair.list()->back());
  }
  return to_json(arguments.get(0), style);
}

/// `path` may have dots, as in "function.name". Without one, this is the object itself.
Value member(Value object, const Value& path, Context& context) {
  if (path.text() == nullptr) return path.is_given() ? item(object, path, context) : object;
  const Value names = apply("split", {{path, "."}}, context);
  for (const Value& name : *names.list()) object = item(object, name, context);
  return object;
}

/// Calls a filter or a test that the argument at `place` names, with the arguments that follow.
auto call_named(const auto& function, const Value& first, const Arguments& arguments,
                std::ptrdiff_t place, Context& context) {
  Arguments inner{.by_place = {arguments.by_place.begin() + place, arguments.by_place.end()}};
  const std::string name = text_of(std::exchange(inner.by_place[0], first));
  return function(name, inner, context);
}

/// `select`, `reject`, `selectattr` and `rejectattr`.
Value selected(const std::string& name, const Value::List& items, const Arguments& arguments,
               Context& context) {
  const std::ptrdiff_t test = name.ends_with("attr") ? 2 : 1;
  Value::List kept;
  for (const Value& each : items) {
    const Value tested = test == 2 ? member(each, arguments.get(1), context) : each;
    const bool passed = std::ssize(arguments.by_place) > test
                            ? call_named(passes, tested, arguments, test, context)
                            : tested.is_true();
    if (passed == name.starts_with("select")) kept.push_back(each);
  }
  return kept;
}

/// As Jinja sorts: texts without regard to case.
Value sorted(const Value::List& items, const Value& path, bool backwards, Context& context) {
  const auto key = [&](const Value& each) {
    const Value value = member(each, path, context);
    return value.text() != nullptr ? Value(lower_case(*value.text())) : value;
  };
  const auto comes_first = [&](const Value& a, const Value& b) {
    return combine(backwards ? ">" : "<", a, b, context).is_true();
  };
  std::list<Value> list(items.begin(), items.end());  // its sort is stable, as Python's is
  list.sort([&](const Value& a, const Value& b) { return comes_first(key(a), key(b)); });
  return Value::List(list.begin(), list.end());
}

Value joined(const Value& list, const std::string& between, const Value& path, Context& context) {
  std::string out;
  const Value items = items_of(list, context);
  for (std::size_t i = 0; i < items.list()->size(); ++i) {
    out.append(i > 0 ? between : "") += as_text(member((*items.list())[i], path, context));
    require_room(out.size());
  }
  return out;
}

std::optional<Value> apply_to_dict(const std::string& name, const Value& dict, Context& context) {
  if (name != "items" && name != "dictsort" && name != "keys" && name != "values")
    return std::nullopt;
  if (dict.dict() == nullptr && dict.is_defined()) unsupported(name);
  Value::List all;
  for (const auto& [key, value] : dict.is_defined() ? *dict.dict() : Value::Dict()) {
    context.spend(2 * Context::kStep);
    all.push_back(name == "keys"     ? key
                  : name == "values" ? value
                                     : Value({key, value}, /*is_tuple=*/true));
  }
  return name == "dictsort" ? sorted(all, std::int64_t{0}, /*backwards=*/false, context) : all;
}

std::optional<Value> apply_to_list(const std::string& name, const Arguments& arguments,
                                   Context& context) {
  const Value first = arguments.get(0);
  const auto items = [&] {
    Value::List list = *items_of(first, context).list();
    context.spend(list.size() * Context::kStep);
    return list;
  };
  if (name == "first" || name == "last")
    return item(first, std::int64_t{name == "first" ? 0 : -1}, context);
  if (name == "list") return items();
  if (name == "reverse") return slice(first, {}, {}, std::int64_t{-1}, context);
  if (name == "join" && first.text() != nullptr && arguments.get(1).list() != nullptr)
    return joined(arguments.get(1), *first.text(), {}, context);  // Python's method
  if (name == "join")
    return joined(first, as_text(arguments.get(1, "d")), arguments.get(2, "attribute"), context);
  if (name == "sort") {
    return sorted(items(), arguments.get(3, "attribute"), arguments.get(1, "reverse").is_true(),
                  context);
  }
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr")
    return selected(name, first.is_true() ? items() : Value::List(), arguments, context);
  if (name != "map") return std::nullopt;
  Value::List mapped = first.is_true() ? items() : Value::List();
  for (Value& each : mapped) {
    each = arguments.by_place.size() > 1 ? call_named(apply, each, arguments, 1, context)
                                         : member(each, arguments.get(1, "attribute"), context);
    if (!each.is_defined()) each = arguments.get(SIZE_MAX, "default");
  }
  return mapped;
}

std::int64_t length_of(const Value& value, Context& context) {
  if (value.text() == nullptr) return std::ssize(*items_of(value, context).list());
  context.spend(value.bytes());
  std::int64_t count = 0;
  for (std::string_view rest = *value.text(); !rest.empty(); ++count) take_character(rest);
  return count;
}

Value range_of(const Arguments& arguments, Context& context) {
  constexpr std::size_t kLongest = 100'000;  // Jinja's own limit
  const std::size_t count = arguments.by_place.size();
  const std::int64_t end = integer_of(arguments.get(count > 1 ? 1 : 0));
  const std::int64_t step = count > 2 ? integer_of(arguments.get(2)) : 1;
  Value::List numbers;
  for (Value next = count > 1 ? arguments.get(0) : std::int64_t{0};
       step > 0 ? integer_of(next) < end : integer_of(next) > end;
       next = combine("+", next, step, context)) {
    if (numbers.size() == kLongest) throw std::runtime_error("a range has over 100,000 numbers");
    numbers.push_back(next);
  }
  return numbers;
}

Value formatted_date(const std::string& date, const std::string& format) {
  std::tm day{};
  if (strptime(date.c_str(), "%Y-%m-%d", &day) == nullptr)
    throw std::runtime_error("the date \"" + excerpt(date) + "\" is not written as YYYY-MM-DD");
  std::array<char, 256> text{};
  return std::string(text.data(), std::strftime(text.data(), text.size(), format.c_str(), &day));
}

}  // namespace

Value apply(const std::string& name, const Arguments& arguments, Context& context) {
  context.spend(Context::kStep);
  Value first = arguments.get(0);
  if (name == "safe") return first;
  if (name == "length" || name == "count") {
    if (arguments.by_place.size() > 1) unsupported(name);
    return length_of(first, context);
  }
  if (name == "default" || name == "d") {
    const bool counts =
        arguments.get(2, "boolean").is_true() ? first.is_true() : first.is_defined();
    const Value otherwise = arguments.get(1, "default_value");
    return counts ? first : otherwise.is_defined() ? otherwise : "";
  }
  if (name == "get" && first.dict() != nullptr) {
    const Value found = item(first, arguments.get(1), context);
    return found.is_defined() ? found : arguments.by_place.size() > 2 ? arguments.get(2) : nullptr;
  }
  std::optional<Value> result = apply_to_dict(name, first, context);
  if (!result) result = apply_to_list(name, arguments, context);
  if (result) {
    context.spend(result->text() != nullptr ? result->bytes() : 0);
    return *result;
  }
  context.spend(first.bytes() * (first.text() != nullptr ? 4 : 16));
  if (name == "int") {
    std::int64_t number = first.flag() != nullptr && *first.flag() ? 1 : 0;
    const std::string digits(trimmed(as_text(first)));
    std::from_chars(digits.data(), digits.data() + digits.size(), number);
    return number;
  }
  result = name == "tojson" ? json_of(arguments) : apply_to_text(name, arguments);
  if (!result) unsupported(name);
  context.spend(result->bytes() * (result->list() != nullptr ? 8 : 1));
  return *result;
}

bool passes(const std::string& name, const Arguments& arguments, Context& context) {
  context.spend(0);
  const Value value = arguments.get(0);
  if (name == "defined" || name == "undefined") return value.is_defined() == (name == "defined");
  if (name == "none") return value.is_none();
  if (name == "string") return value.text() != nullptr;
  if (name == "mapping") return value.dict() != nullptr;
  if (name == "boolean") return value.flag() != nullptr;
  if (name == "integer") return value.integer() != nullptr;
  if (name == "float") return value.real() != nullptr;
  if (name == "true" || name == "false")
    return value.flag() != nullptr && *value.flag() == (name == "true");
  const bool is_number =
      value.flag() != nullptr || value.integer() != nullptr || value.real() != nullptr;
  if (name == "number") return is_number;
  if (name == "iterable" || name == "sequence") return !is_number && !value.is_none();
  if (name == "even" || name == "odd") return (integer_of(value) % 2 == 0) == (name == "even");
  if (name == "divisibleby") return !combine("%", value, arguments.get(1), context).is_true();
  static const std::map<std::string, const char*> operators = {
      {"equalto", "=="}, {"eq", "=="}, {"==", "=="}, {"ne", "!="}, {"!=", "!="},
      {"lt", "<"},       {"le", "<="}, {"gt", ">"},  {"ge", ">="}, {"in", "in"}};
  if (!operators.contains(name)) unsupported("is " + name);
  return combine(operators.at(name), value, arguments.get(1), context).is_true();
}

Value call(const std::string& name, const Arguments& arguments, Context& context) {
  context.spend(4 * Context::kStep);
  if (const auto found = context.macros.find(name); found != context.macros.end()) {
    const auto macro = found->second;  // it may define itself anew
    return macro(context, arguments);
  }
  if (name == "raise_exception")
    throw std::runtime_error("it says: " + excerpt(as_text(arguments.get(0))));
  if (name == "range") return range_of(arguments, context);
  if (name == "strftime_now") return formatted_date(context.date, text_of(arguments.get(0)));
  if (name != "namespace" && name != "dict") unsupported(name);
  const Value first = arguments.get(0);
  Value::Dict items = first.dict() != nullptr ? *first.dict() : Value::Dict();
  context.spend(items.size() * Context::kStep);
  for (const auto& [key, value] : arguments.by_name) set_item(items, key, value);
  return name == "dict" ? Value(items) : Value::make_namespace(items);
}

}  // namespace ampengine::lm::jinja
