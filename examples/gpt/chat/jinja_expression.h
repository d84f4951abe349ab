// Reads what stands inside one of a template's tags.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "run/json_file.h"

namespace gpt::jinja {

/// The variables: an object for the template, and one for each loop that it is in.
using Scopes = std::vector<Json>;
using Expression = std::function<Json(Scopes&)>;

/// The innermost variable of that name, or null.
Json* find_variable(Scopes& scopes, const std::string& name);

class Tag {
 public:
  /// Takes the words up to the tag's `}}` or `%}`, and that, off the front of `source`.
  explicit Tag(std::string_view& source);

  /// Whether it ends in `-}}` or `-%}`.
  [[nodiscard]] bool strips_space() const { return strips_space_; }

  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string take();
  /// Throws if words are left.
  void finish();

  Expression expression();
  /// An expression without `a if b else c`.
  Expression disjunction();

 private:
  [[nodiscard]] std::string_view peek(std::size_t ahead = 0) const;
  Expression conjunction();
  Expression negation();
  /// From comparisons, at 0, to multiplication.
  Expression binary(std::size_t level);
  Expression filtered();
  Expression atom();
  Expression subscript(const Expression& object);
  /// Those before `closing`, after the `given` ones. Named ones are passed last, as one object.
  std::vector<Expression> arguments(std::string_view closing, std::vector<Expression> given);

  std::vector<std::string> words_;  ///< A string is unescaped, and starts with one `"`.
  std::size_t next_ = 0;
  bool strips_space_ = false;
};

}  // namespace gpt::jinja
