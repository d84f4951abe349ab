// Each rule of the grammar returns a function that evaluates what it has read.
#include "chat/jinja_expression.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "chat/jinja_values.h"

namespace gpt::jinja {
namespace {

/// It bounds the depth of the recursion too.
constexpr std::size_t kMostWordsInTag = 500;

bool is_name_character(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

std::string take_string(std::string_view& source) {
  constexpr std::string_view kEscapes = R"(nrt\'")";
  constexpr std::string_view kMeanings = "\n\r\t\\'\"";
  std::string text = "\"";
  for (std::size_t i = 1; i < source.size(); ++i) {
    if (source[i] == source[0]) {
      source.remove_prefix(i + 1);
      return text;
    }
    if (source[i] != '\\' || i + 1 == source.size()) {
      text += source[i];
    } else if (const std::size_t known = kEscapes.find(source[++i]); known < kEscapes.size()) {
      text += kMeanings[known];
    } else {
      unsupported(std::string(source.substr(i - 1, 2)));
    }
  }
  unsupported(std::string(source));
}

std::string take_word(std::string_view& source) {
  if (source[0] == '"' || source[0] == '\'') return take_string(source);
  auto size = static_cast<std::size_t>(std::ranges::find_if_not(source, is_name_character) -
                                       source.begin());
  for (const std::string_view pair : {"==", "!=", "<=", ">=", "}}", "%}"})
    size = source.starts_with(pair) ? 2 : size;
  const std::string_view word = source.substr(0, std::max<std::size_t>(size, 1));
  source.remove_prefix(word.size());
  return std::string(word);
}

Expression constant(const Json& value) {
  return [value](Scopes& /*scopes*/) { return value; };
}

Expression negated(const Expression& value) {
  return [value](Scopes& scopes) { return Json(!is_true(value(scopes))); };
}

Json::array_t evaluate(const std::vector<Expression>& all, Scopes& scopes) {
  Json::array_t values;
  for (const Expression& each : all) values.push_back(each(scopes));
  return values;
}

Expression calling(const std::string& name, const std::vector<Expression>& arguments) {
  return [=](Scopes& scopes) { return call(name, evaluate(arguments, scopes)); };
}

}  // namespace

Json* find_variable(Scopes& scopes, const std::string& name) {
  for (std::size_t i = scopes.size(); i-- > 0;) {
    if (scopes[i].contains(name)) return &scopes[i][name];
  }
  return nullptr;
}

Tag::Tag(std::string_view& source) {
  while (true) {
    source = without_leading_space(source);
    if (source.empty() || words_.size() > kMostWordsInTag) unsupported("an endless tag");
    std::string word = take_word(source);
    if (word == "}}" || word == "%}") break;
    words_.push_back(std::move(word));
  }
  strips_space_ = !words_.empty() && words_.back() == "-";
  if (strips_space_) words_.pop_back();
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

Expression Tag::expression() {
  Expression value = disjunction();
  if (!accept("if")) return value;
  const Expression condition = disjunction();
  const Expression otherwise = accept("else") ? expression() : constant(undefined());
  return [=](Scopes& scopes) { return (is_true(condition(scopes)) ? value : otherwise)(scopes); };
}

Expression Tag::disjunction() {
  Expression left = conjunction();
  if (!accept("or")) return left;
  return [left, right = disjunction()](Scopes& scopes) {
    const Json value = left(scopes);
    return is_true(value) ? value : right(scopes);
  };
}

Expression Tag::conjunction() {
  Expression left = negation();
  if (!accept("and")) return left;
  return [left, right = conjunction()](Scopes& scopes) {
    const Json value = left(scopes);
    return is_true(value) ? right(scopes) : value;
  };
}

Expression Tag::negation() { return accept("not") ? negated(negation()) : binary(0); }

Expression Tag::binary(std::size_t level) {
  static const std::array<std::vector<std::string_view>, 4> levels = {
      {{"==", "!=", "<", ">", "<=", ">=", "in", "not"}, {"+", "-"}, {"~"}, {"%", "*", "/"}}};
  if (level == levels.size()) return filtered();
  Expression left = binary(level + 1);
  while (std::ranges::count(levels.at(level), peek()) > 0) {
    const bool inverted = accept("not");
    const std::string operation = take();
    left = [=, right = binary(level + 1)](Scopes& scopes) {
      return combine(operation, left(scopes), right(scopes));
    };
    if (inverted) left = negated(left);
    if (level == 0) break;  // Python's a < b < c is not (a < b) < c
  }
  return left;
}

Expression Tag::filtered() {
  Expression value = atom();
  while (true) {
    if (accept("[")) {
      value = subscript(value);
    } else if (accept(".")) {
      const std::string name = take();
      if (accept("(")) {
        value = calling(name, arguments(")", {value}));
      } else {
        const Json key = std::isdigit(name[0]) != 0 ? parse_json(name) : Json(name);
        value = [=](Scopes& scopes) { return item(value(scopes), key); };
      }
    } else if (accept("|")) {
      const std::string name = take();
      value = calling(name, accept("(") ? arguments(")", {value}) : std::vector{value});
    } else if (accept("is")) {
      const bool inverted = accept("not");
      value = [=, name = take()](Scopes& scopes) {
        return Json(passes(name, value(scopes)) != inverted);
      };
    } else {
      return value;
    }
  }
}

Expression Tag::subscript(const Expression& object) {
  const Expression begin = peek() == ":" ? constant(nullptr) : expression();
  if (accept("]")) return [=](Scopes& scopes) { return item(object(scopes), begin(scopes)); };
  expect(":");
  const Expression end = peek() == "]" ? constant(nullptr) : expression();
  expect("]");
  return [=](Scopes& scopes) { return slice(object(scopes), begin(scopes), end(scopes)); };
}

Expression Tag::atom() {
  std::string word = take();
  if (word == "(") {
    Expression inner = expression();
    expect(")");
    return inner;
  }
  if (word == "[")
    return [items = arguments("]", {})](Scopes& scopes) { return Json(evaluate(items, scopes)); };
  if (word == "-")
    return [value = atom()](Scopes& scopes) { return combine("-", 0, value(scopes)); };
  if (word[0] == '"') {
    while (peek().starts_with('"')) word += take().substr(1);
    return constant(word.substr(1));
  }
  if (!is_name_character(word[0])) unsupported(word);
  if (std::isdigit(word[0]) != 0) return constant(parse_json(word));
  if (word == "true" || word == "True") return constant(true);
  if (word == "false" || word == "False") return constant(false);
  if (word == "none" || word == "None") return constant(nullptr);
  if (accept("(")) return calling(word, arguments(")", {}));
  return [word](Scopes& scopes) {
    const Json* value = find_variable(scopes, word);
    return value != nullptr ? *value : undefined();
  };
}

std::vector<Expression> Tag::arguments(std::string_view closing, std::vector<Expression> given) {
  std::map<std::string, Expression> named;
  while (!accept(closing)) {
    if (peek(1) == "=") {
      Expression& value = named[take()];
      expect("=");
      value = expression();
    } else {
      given.push_back(expression());
    }
    if (peek() != closing) expect(",");
  }
  if (named.empty()) return given;
  given.emplace_back([named](Scopes& scopes) {
    Json object;
    for (const auto& [name, value] : named) object[name] = value(scopes);
    return object;
  });
  return given;
}

}  // namespace gpt::jinja
