// Reads a template's text and tags.
#include "chat/jinja.h"

#include <optional>
#include <utility>

#include "chat/jinja_expression.h"
#include "chat/jinja_statements.h"

namespace ampengine::lm::jinja {
namespace {

/// Of blocks, where each `elif` counts as one more.
constexpr int kDeepestBlock = 100;

class Parser {
 public:
  explicit Parser(std::string_view source) : rest_(source) {
    if (rest_.ends_with('\n')) rest_.remove_suffix(1);
  }

  Statement whole() {
    auto [body, closing] = block(0);
    if (closing) unsupported(closing->take());
    return body;
  }

 private:
  /// The statements up to the end, or to a tag that does not start one, which is returned too.
  std::pair<Statement, std::optional<Tag>> block(int depth) {
    if (depth > kDeepestBlock) unsupported("too many blocks in one another");
    std::vector<Statement> statements;
    std::optional<Tag> closing;
    while (!rest_.empty() && !closing) {
      const auto [text, kind] = take_text();
      if (!text.empty())
        statements.push_back(print([value = Value(text)](Context& /*context*/) { return value; }));
      if (kind == '#') skip_comment();
      if (kind != '{' && kind != '%') continue;
      Tag tag(rest_);
      skip_space_after(tag.space_control(), kind);
      if (const Statement next = kind == '{' ? print(tag.tuple()) : statement(tag, depth + 1)) {
        tag.finish();
        statements.push_back(next);
      } else {
        closing = tag;
      }
    }
    return {sequence(statements), closing};
  }

  /// The text before the next tag, and that tag's second character. The tag's opening is dropped.
  std::pair<std::string_view, char> take_text() {
    std::size_t size = rest_.find('{');
    while (size < rest_.size() && rest_.substr(size + 1, 1).find_first_of("{%#") != 0)
      size = rest_.find('{', size + 1);
    if (size == std::string_view::npos) return {std::exchange(rest_, {}), 0};
    std::string_view text = rest_.substr(0, size);
    const char kind = rest_[size + 1];
    rest_.remove_prefix(size + 2);
    if (const bool strips = rest_.starts_with('-'); strips || rest_.starts_with('+')) {
      rest_.remove_prefix(1);
      return {strips ? without_trailing_space(text) : text, kind};
    }
    // Jinja's lstrip_blocks: a block's tag loses its indentation.
    const std::size_t kept = text.find_last_not_of(" \t") + 1;
    const bool starts_line = kept > 0 ? text[kept - 1] == '\n' : at_line_start_;
    return {kind != '{' && starts_line ? text.substr(0, kept) : text, kind};
  }

  void skip_comment() {
    const std::size_t end = rest_.find("#}");
    if (end == std::string_view::npos) unsupported("an endless comment");
    const char control = end > 0 ? rest_[end - 1] : '\0';
    rest_.remove_prefix(end + 2);
    skip_space_after(control, '#');
  }

  void skip_space_after(char control, char kind) {
    at_line_start_ = kind != '{' && control != '+' && rest_.starts_with('\n');  // trim_blocks
    rest_ = control == '-' ? without_leading_space(rest_) : rest_.substr(at_line_start_ ? 1 : 0);
  }

  /// Empty if the tag does not start one.
  Statement statement(Tag& tag, int depth) {
    if (tag.accept("if")) return branch(tag, depth);
    if (tag.accept("for")) return loop(tag, depth);
    if (tag.accept("set")) return assignment(tag, depth);
    if (tag.accept("macro")) return macro(tag, depth);
    if (tag.accept("generation")) return scoped(closed_block("endgeneration", depth));
    if (tag.accept("filter"))
      return print(with_filters(tag, tag.filter(captured(closed_block("endfilter", depth)))));
    if (tag.peek() != "break" && tag.peek() != "continue") return {};
    const Flow flow = tag.take() == "break" ? Flow::kBreak : Flow::kContinue;
    return [flow](Context& /*context*/, std::string& /*out*/) { return flow; };
  }

  std::pair<Statement, Tag> open_block(const std::string& word, int depth) {
    auto [body, closing] = block(depth);
    if (!closing) unsupported("a block without " + word);
    return {body, *closing};
  }

  Statement closed_block(const std::string& word, int depth) {
    auto [body, closing] = open_block(word, depth);
    closing.expect(word);
    closing.finish();
    return body;
  }

  /// What follows an `else`, or nothing if `closing` is the block's end.
  Statement else_block(Tag& closing, const std::string& word, int depth) {
    const bool has_else = closing.accept("else");
    if (!has_else) closing.expect(word);
    closing.finish();
    return has_else ? closed_block(word, depth) : Statement();
  }

  Statement branch(Tag& tag, int depth) {
    const Expression condition = tag.expression();
    tag.finish();
    auto [body, closing] = open_block("endif", depth);
    const Statement otherwise =
        closing.accept("elif") ? branch(closing, depth + 1) : else_block(closing, "endif", depth);
    return [=, then = body](Context& context, std::string& out) {
      const Statement& chosen = condition(context).is_true() ? then : otherwise;
      return chosen ? chosen(context, out) : Flow::kGoOn;
    };
  }

  static Names names_in(Tag& tag) {
    const bool has_brackets = tag.accept("(");
    Names names = {tag.take()};
    while (tag.accept(",")) names.push_back(tag.take());
    if (has_brackets) tag.expect(")");
    return names;
  }

  static Expression with_filters(Tag& tag, Expression value) {
    while (tag.accept("|")) value = tag.filter(value);
    return value;
  }

  Statement loop(Tag& tag, int depth) {
    const Names names = names_in(tag);
    tag.expect("in");
    Loop parts{.names = names, .items = tag.disjunction()};
    if (tag.accept("if")) parts.condition = tag.expression();
    auto [body, closing] = open_block("endfor", depth);
    parts.body = body;
    parts.otherwise = else_block(closing, "endfor", depth);
    return run_loop(parts);
  }

  Statement assignment(Tag& tag, int depth) {
    const Names names = names_in(tag);
    const std::string member = tag.accept(".") ? tag.take() : "";
    const Expression value =
        tag.accept("=") ? tag.tuple() : with_filters(tag, captured(closed_block("endset", depth)));
    return member.empty() ? assign(names, value) : assign_member(names[0], member, value);
  }

  Statement macro(Tag& tag, int depth) {
    const std::string name = tag.take();
    Parameters parameters;
    for (tag.expect("("); !tag.accept(")"); tag.accept(",")) {
      const std::string parameter = tag.take();
      parameters.emplace_back(parameter, tag.accept("=") ? tag.expression() : Expression());
    }
    return define_macro(name, parameters, closed_block("endmacro", depth));
  }

  std::string_view rest_;
  bool at_line_start_ = true;
};

/// A fraction of a second's work, and more for a long conversation. Some templates look through
/// all the messages for each one.
std::size_t budget_for(const Value& variables) {
  const Value::List* messages = variables["messages"].list();
  const std::size_t count = messages != nullptr ? messages->size() : 0;
  return Context::kStep * (4'000'000 + 64 * count * count + 16 * variables.bytes());
}

auto naming_the_template(const auto& work) {
  try {
    return work();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string("the chat template fails: ") + error.what());
  }
}

}  // namespace

Template compile(std::string_view source) {
  std::string plain;  // Jinja reads every kind of line end as "\n"
  for (std::size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) plain += source[i] == '\r' ? '\n' : source[i];
  }
  const Statement body = naming_the_template([&] { return Parser(plain).whole(); });
  return [body](const Value::Dict& variables, const std::string& date) {
    Context context{.budget = budget_for(variables), .date = date, .scopes = {variables}};
    if (!date.empty()) set_item(context.scopes[0], "strftime_now", true);  // for `is defined`
    naming_the_template([&] { return body(context, context.output.text); });
    return std::move(context.output);
  };
}

}  // namespace ampengine::lm::jinja
