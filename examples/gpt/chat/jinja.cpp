#include "chat/jinja.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "chat/jinja_expression.h"
#include "chat/jinja_values.h"

namespace gpt::jinja {
namespace {

using Statement = std::function<void(Scopes&, std::string& out)>;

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
      statements.emplace_back(
          [text = std::string(text)](Scopes& /*scopes*/, std::string& out) { out += text; });
      if (kind == '#') skip_comment();
      if (kind != '{' && kind != '%') continue;
      Tag tag(rest_);
      skip_space_after(tag.strips_space(), kind);
      if (const Statement next = kind == '{' ? output(tag) : statement(tag, depth + 1)) {
        statements.push_back(next);
      } else {
        closing = tag;
      }
    }
    const auto run = [statements](Scopes& scopes, std::string& out) {
      for (const Statement& each : statements) each(scopes, out);
    };
    return {run, closing};
  }

  /// The text before the next tag, and that tag's second character. The tag's opening is dropped.
  std::pair<std::string_view, char> take_text() {
    const std::size_t size = std::min({rest_.find("{{"), rest_.find("{%"), rest_.find("{#")});
    if (size == std::string_view::npos) return {std::exchange(rest_, {}), 0};
    std::string_view text = rest_.substr(0, size);
    const char kind = rest_[size + 1];
    rest_.remove_prefix(size + 2);
    if (rest_.starts_with('-')) {
      rest_.remove_prefix(1);
      return {without_trailing_space(text), kind};
    }
    // Jinja's lstrip_blocks: a block's tag loses its indentation.
    const std::size_t kept = text.find_last_not_of(" \t") + 1;
    const bool starts_line = kept > 0 ? text[kept - 1] == '\n' : at_line_start_;
    return {kind != '{' && starts_line ? text.substr(0, kept) : text, kind};
  }

  void skip_comment() {
    const std::size_t end = rest_.find("#}");
    if (end == std::string_view::npos) unsupported("an endless comment");
    const bool strips = rest_.substr(0, end).ends_with('-');
    rest_.remove_prefix(end + 2);
    skip_space_after(strips, '#');
  }

  void skip_space_after(bool all, char kind) {
    at_line_start_ = kind != '{' && rest_.starts_with('\n');  // Jinja's trim_blocks
    rest_ = all ? without_leading_space(rest_) : rest_.substr(at_line_start_ ? 1 : 0);
  }

  static Statement output(Tag& tag) {
    const Expression value = tag.expression();
    tag.finish();
    return [value](Scopes& scopes, std::string& out) { out += as_text(value(scopes)); };
  }

  /// Null if the tag does not start one.
  Statement statement(Tag& tag, int depth) {
    if (tag.accept("if")) return branch(tag, depth);
    if (tag.accept("for")) return loop(tag, depth);
    if (tag.accept("set")) return assignment(tag);
    if (tag.accept("generation")) return closed_block("endgeneration", depth);
    return nullptr;
  }

  Statement closed_block(const std::string& word, int depth) {
    auto [body, closing] = block(depth);
    if (!closing) unsupported("a block without " + word);
    closing->expect(word);
    closing->finish();
    return body;
  }

  Statement branch(Tag& tag, int depth) {
    const Expression condition = tag.expression();
    tag.finish();
    auto [body, closing] = block(depth);
    if (!closing) unsupported("a block without endif");
    Statement otherwise;
    if (closing->accept("elif")) {
      otherwise = branch(*closing, depth + 1);
    } else if (closing->accept("else")) {
      closing->finish();
      otherwise = closed_block("endif", depth);
    } else {
      closing->expect("endif");
      closing->finish();
    }
    return [=, then = body](Scopes& scopes, std::string& out) {
      const Statement& chosen = is_true(condition(scopes)) ? then : otherwise;
      if (chosen) chosen(scopes, out);
    };
  }

  Statement loop(Tag& tag, int depth) {
    const std::string name = tag.take();
    bool unpacks = false;
    for (; tag.accept(","); unpacks = true) tag.take();
    tag.expect("in");
    const Expression list = tag.disjunction();
    tag.finish();
    return [=, body = closed_block("endfor", depth)](Scopes& scopes, std::string& out) {
      const Json items = list(scopes);
      if (items.is_discarded()) return;
      if (unpacks || !items.is_array()) unsupported("for " + name);
      for (std::size_t i = 0; i < items.size(); ++i) {
        const Json place = {{"index0", i},
                            {"index", i + 1},
                            {"revindex0", items.size() - i - 1},
                            {"revindex", items.size() - i},
                            {"first", i == 0},
                            {"last", i + 1 == items.size()},
                            {"length", items.size()},
                            {"previtem", i > 0 ? items[i - 1] : undefined()},
                            {"nextitem", item(items, i + 1)}};
        scopes.push_back({{name, items[i]}, {"loop", place}});
        body(scopes, out);
        scopes.pop_back();
      }
    };
  }

  static Statement assignment(Tag& tag) {
    const std::string name = tag.take();
    const std::string member = tag.accept(".") ? tag.take() : "";
    tag.expect("=");
    const Expression value = tag.expression();
    tag.finish();
    return [=](Scopes& scopes, std::string& /*out*/) {
      Json result = value(scopes);
      Json* owner = member.empty() ? &scopes.back() : find_variable(scopes, name);
      if (owner == nullptr) unsupported("set " + name);
      (*owner)[member.empty() ? name : member] = std::move(result);
    };
  }

  std::string_view rest_;
  bool at_line_start_ = true;
};

auto with_plain_errors(const auto& work) {
  try {
    return work();
  } catch (const Json::exception& error) {
    throw std::runtime_error("the chat template fails: " + cause_of(error));
  }
}

}  // namespace

Template compile(std::string_view source) {
  std::string plain;  // Jinja reads every kind of line end as "\n"
  for (std::size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) plain += source[i] == '\r' ? '\n' : source[i];
  }
  const Statement body = with_plain_errors([&] { return Parser(plain).whole(); });
  return [body](Json variables) {
    Scopes scopes;
    scopes.push_back(std::move(variables));
    std::string out;
    with_plain_errors([&] { body(scopes, out); });
    return out;
  };
}

}  // namespace gpt::jinja
