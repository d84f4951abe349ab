// Each rule of the grammar returns a function that evaluates what it has read.
#include "chat/jinja_expression.h"

#include <array>
#include <cctype>
#include <charconv>

#include "base/value_json.h"
#include "chat/jinja_builtins.h"
#include "chat/jinja_values.h"

namespace ampengine::lm::jinja {
namespace {

/// It bounds the depth of the recursion too.
constexpr std::size_t kMostWordsInTag = 500;

bool is_digit(unsigned char c) { return std::isdigit(c) != 0; }
bool is_name_character(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

/// What the escape after a backslash stands for. As in Python, an unknown one stays as it is.
std::string take_escape(std::string_view& source) {
  constexpr std::string_view kEscapes = "nrtbfv0\\'\"";
  constexpr std::array kMeanings = {'\n', '\r', '\t', '\b', '\f', '\v', '\0', '\\', '\'', '"'};
  const char letter = source[0];
  source.remove_prefix(1);
  if (const std::size_t known = kEscapes.find(letter); known < kEscapes.size())
    return {kMeanings.at(known)};
  const std::size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
  if (digits == 0 || digits > source.size()) return letter == '\n' ? "" : std::string{'\\', letter};
  std::uint32_t symbol = 0;
  const std::string hex(source.substr(0, digits));
  std::from_chars(hex.data(), hex.data() + hex.size(), symbol, 16);
  source.remove_prefix(digits);
  return encode_utf8({symbol});
}

std::string take_string(std::string_view& source) {
  const char quote = source[0];
  std::string text = "\"";
  for (source.remove_prefix(1); source.size() > 1;) {
    const char c = source[0];
    source.remove_prefix(1);
    if (c == quote) return text;
    c == '\\' ? text += take_escape(source) : text += c;
  }
  unsupported("an endless string");
}

/// After a dot, digits are an index, and so have no fraction.
std::string take_word(std::string_view& source, bool after_dot) {
  if (source[0] == '"' || source[0] == '\'') return take_string(source);
  const auto name_end = [&](std::size_t start) {
    while (start < source.size() && is_name_character(source[start])) ++start;
    return start;
  };
  std::size_t size = name_end(0);
  if (is_digit(source[0]) && !after_dot && size + 1 < source.size() && source[size] == '.' &&
      is_digit(source[size + 1]))
    size = name_end(size + 1);
  for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"})
    size = source.starts_with(pair) ? 2 : size;
  const std::string_view word = source.substr(0, std::max<std::size_t>(size, 1));
  source.remove_prefix(word.size());
  return std::string(word);
}

Expression constant(const Value& value) {
  return [value](Context& /*context*/) { return value; };
}

Expression negated(const Expression& value) {
  return [value](Context& context) { return Value(!value(context).is_true()); };
}

Expression combined(const std::string& operation, const Expression& left, const Expression& right) {
  return [=](Context& context) {
    const Value first = left(context);
    return combine(operation, first, right(context), context);
  };
}

/// Python's `or` if `stops_at` is true, and else its `and`.
Expression short_circuit(bool stops_at, const Expression& left, const Expression& right) {
  return [=](Context& context) {
    const Value value = left(context);
    return value.is_true() == stops_at ? value : right(context);
  };
}

}  // namespace

Tag::Tag(std::string_view& source) {
  for (int braces = 0;;) {
    source = without_leading_space(source);
    if (source.empty() || words_.size() > kMostWordsInTag) unsupported("an endless tag");
    if (braces == 0 && (source.starts_with("}}") || source.starts_with("%}"))) break;
    words_.push_back(take_word(source, !words_.empty() && words_.back() == "."));
    braces += words_.back() == "{" ? 1 : words_.back() == "}" ? -1 : 0;
  }
  source.remove_prefix(2);
  if (words_.empty() || (words_.back() != "-" && words_.back() != "+")) return;
  space_control_ = words_.back()[0];
  words_.pop_back();
}

std::string_view Tag::peek(std::size_t ahead) const {
  return next_ + ahead < words_.size() ? words_[next_ + ahead] : std::string_view();
}

bool Tag::accept(std::string_view word) {
  if (peek() != word) return false;
  ++next_;
  return true;
}

void Tag::expect(std::string_view word) {
  if (!accept(word)) unsupported(take());
}

std::string Tag::take() {
  if (peek().empty()) unsupported(words_.empty() ? "an empty tag" : words_.back());
  return words_[next_++];
}

void Tag::finish() {
  if (!peek().empty()) unsupported(take());
}

Expression Tag::tuple() {
  std::vector<Expression> items;
  bool has_comma = true;
  while (has_comma && peek() != ")" && (items.empty() || !peek().empty())) {
    items.push_back(expression());
    has_comma = accept(",");
  }
  if (items.size() == 1 && !has_comma) return items[0];
  return [items](Context& context) {
    Value::List values;
    for (const Expression& each : items) values.push_back(each(context));
    return Value(values, /*is_tuple=*/true);
  };
}

Expression Tag::expression() {
  Expression value = disjunction();
  if (!accept("if")) return value;
  const Expression condition = disjunction();
  const Expression otherwise = accept("else") ? expression() : constant({});
  return
      [=](Context& context) { return (condition(context).is_true() ? value : otherwise)(context); };
}

Expression Tag::disjunction() {
  const Expression left = conjunction();
  return accept("or") ? short_circuit(true, left, disjunction()) : left;
}

Expression Tag::conjunction() {
  const Expression left = negation();
  return accept("and") ? short_circuit(false, left, conjunction()) : left;
}

Expression Tag::negation() { return accept("not") ? negated(negation()) : comparison(); }

// As in Python, a < b < c means a < b and b < c.
Expression Tag::comparison() {
  constexpr std::array<std::string_view, 8> kOperators = {"==", "!=", "<",  ">",
                                                          "<=", ">=", "in", "not"};
  Expression left = binary(0);
  Expression all;
  while (std::ranges::count(kOperators, peek()) > 0) {
    const bool inverted = accept("not");
    const std::string operation = take();
    const Expression right = binary(0);
    Expression pair = combined(operation, std::exchange(left, right), right);
    if (inverted) pair = negated(pair);
    all = all ? short_circuit(false, all, pair) : pair;
  }
  return all ? all : left;
}

Expression Tag::binary(std::size_t level) {
  static const std::array<std::vector<std::string_view>, 4> levels = {
      {{"+", "-"}, {"~"}, {"%", "*", "/", "//"}, {"**"}}};
  if (level == levels.size()) return filtered();
  Expression left = binary(level + 1);
  while (std::ranges::count(levels.at(level), peek()) > 0) {
    const std::string operation = take();
    left = combined(operation, left, binary(level + 1));
  }
  return left;
}

Expression Tag::filtered() {
  Expression value = operand();
  while (peek() == "|" || peek() == "is") value = take() == "|" ? filter(value) : test(value);
  return value;
}

Expression Tag::filter(const Expression& value) {
  const std::string name = take();
  return [name, given = arguments(accept("(") ? ")" : "", {value})](Context& context) {
    return apply(name, given(context), context);
  };
}

Expression Tag::test(const Expression& value) {
  const bool inverted = accept("not");
  const std::string name = take();
  // One argument needs no brackets.
  constexpr std::array<std::string_view, 6> kKeywords = {"and", "or", "if", "else", "is", "not"};
  std::vector<Expression> first = {value};
  const std::string_view next = peek();
  if (!next.empty() && std::ranges::count(kKeywords, next) == 0 &&
      (is_name_character(next[0]) || next[0] == '"' || next == "["))
    first.push_back(operand());
  return [=, given = arguments(accept("(") ? ")" : "", first)](Context& context) {
    return Value(passes(name, given(context), context) != inverted);
  };
}

Expression Tag::operand() {
  if (accept("-")) return combined("-", constant(std::int64_t{0}), operand());
  Expression value = atom();
  while (peek() == "[" || peek() == ".") {
    if (take() == "[") {
      value = subscript(value);
    } else if (peek(1) == "(") {
      value = filter(value);
    } else {
      const std::string name = take();
      const Value key = is_digit(name[0]) ? parse_value(name) : Value(name);
      value = [=](Context& context) { return item(value(context), key, context); };
    }
  }
  return value;
}

Expression Tag::subscript(const Expression& object) {
  const auto bound = [&] { return peek() == ":" || peek() == "]" ? constant({}) : expression(); };
  const Expression begin = bound();
  if (accept("]"))
    return [=](Context& context) { return item(object(context), begin(context), context); };
  expect(":");
  const Expression end = bound();
  const Expression step = accept(":") ? bound() : constant({});
  expect("]");
  return [=](Context& context) {
    return slice(object(context), begin(context), end(context), step(context), context);
  };
}

Expression Tag::atom() {
  std::string word = take();
  if (word == "(") {
    Expression inner = tuple();
    expect(")");
    return inner;
  }
  if (word == "[")
    return
        [items = arguments("]", {})](Context& context) { return Value(items(context).by_place); };
  if (word == "{") return dict();
  if (word[0] == '"') {
    while (peek().starts_with('"')) word += take().substr(1);
    return constant(word.substr(1));
  }
  if (!is_name_character(word[0])) unsupported(word);
  if (is_digit(word[0])) return constant(parse_value(word));
  if (word == "true" || word == "True") return constant(true);
  if (word == "false" || word == "False") return constant(false);
  if (word == "none" || word == "None") return constant(nullptr);
  if (accept("(")) {
    return [word, given = arguments(")", {})](Context& context) {
      return call(word, given(context), context);
    };
  }
  return [word](Context& context) {
    context.spend(0);
    return context.find(word);
  };
}

Expression Tag::dict() {
  std::vector<std::pair<Expression, Expression>> pairs;
  while (!accept("}")) {
    const Expression key = expression();
    expect(":");
    pairs.emplace_back(key, expression());
    if (peek() != "}") expect(",");
  }
  return [pairs](Context& context) {
    context.spend(pairs.size() * Context::kStep);
    Value::Dict items;
    for (const auto& [key, value] : pairs) set_item(items, text_of(key(context)), value(context));
    return Value(items);
  };
}

Tag::ArgumentsOf Tag::arguments(std::string_view closing, std::vector<Expression> given) {
  std::vector<std::pair<std::string, Expression>> named;
  while (!closing.empty() && !accept(closing)) {
    if (peek(1) == "=") {
      const std::string name = take();
      expect("=");
      named.emplace_back(name, expression());
    } else {
      given.push_back(expression());
    }
    if (peek() != closing) expect(",");
  }
  return [given = std::move(given), named](Context& context) {
    context.spend((given.size() + named.size()) * sizeof(Value));
    Arguments values;
    for (const Expression& each : given) values.by_place.push_back(each(context));
    for (const auto& [name, each] : named) values.by_name.emplace_back(name, each(context));
    return values;
  };
}

}  // namespace ampengine::lm::jinja
