// Reads what stands inside one of a template's tags.
#pragma once

#include "chat/jinja_context.h"

namespace ampengine::lm::jinja {

class Tag {
 public:
  /// Takes the words up to the tag's `}}` or `%}`, and that, off the front of `source`.
  explicit Tag(std::string_view& source);

  /// The `-` or `+` before the tag's end, which says what becomes of white space, or else 0.
  [[nodiscard]] char space_control() const { return space_control_; }

  [[nodiscard]] std::string_view peek(std::size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string take();
  /// Throws if words are left.
  void finish();

  Expression expression();
  /// An expression without `a if b else c`.
  Expression disjunction();
  /// One expression or, if there is a comma, a tuple of them.
  Expression tuple();
  /// Applies the filter that comes next, after its `|`, to `value`.
  Expression filter(const Expression& value);

 private:
  using ArgumentsOf = Node<Arguments, Context&>;

  Expression conjunction();
  Expression negation();
  Expression comparison();
  /// From addition, at 0, to powers.
  Expression binary(std::size_t level);
  Expression filtered();
  Expression test(const Expression& value);
  /// With a sign before it, and members, subscripts and methods after it.
  Expression operand();
  Expression atom();
  Expression dict();
  Expression subscript(const Expression& object);
  /// Those up to `closing`, unless it is empty, after the `given` ones.
  ArgumentsOf arguments(std::string_view closing, std::vector<Expression> given);

  std::vector<std::string> words_;  ///< A string is unescaped, and starts with one `"`.
  std::size_t next_ = 0;
  char space_control_ = 0;
};

}  // namespace ampengine::lm::jinja
