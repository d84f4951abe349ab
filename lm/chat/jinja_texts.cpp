// The filters and methods of texts.
#include <clocale>
#include <cwctype>

#include "chat/jinja_builtins.h"
#include "chat/jinja_values.h"

namespace ampengine::lm::jinja {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

/// Without white space or, if they are given, those characters.
std::string_view stripped(std::string_view text, const Value& characters, bool left, bool right) {
  const auto goes = [&](std::string_view character) {
    if (characters.is_given()) return text_of(characters).find(character) != kNowhere;
    // Python also takes the four separators of ASCII for white space.
    return (character[0] >= '\x1c' && character[0] <= '\x1f') || trimmed(character).empty();
  };
  for (std::string_view rest = text; left && !rest.empty() && goes(take_character(rest));)
    text = rest;
  while (right && !text.empty() && goes(text.substr(character_start(text, text.size() - 1))))
    text = text.substr(0, character_start(text, text.size() - 1));
  return text;
}

/// The first `capitals` characters in upper case, and the others in lower case.
std::string with_case(std::string_view text, std::size_t capitals) {
  static auto* const unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (unicode == nullptr) throw std::runtime_error("the system lacks the locale C.UTF-8");
  std::u32string symbols = decode_utf8(text);
  for (std::size_t i = 0; i < symbols.size(); ++i)
    symbols[i] = i < capitals ? towupper_l(symbols[i], unicode) : towlower_l(symbols[i], unicode);
  return encode_utf8(symbols);
}

/// At the separator or, without one, at runs of white space.
Value::List split(std::string_view text, const Value& separator, const Value& most) {
  if (separator.is_given() && text_of(separator).empty())
    throw std::runtime_error("it splits at an empty text");
  Value::List parts;
  for (std::int64_t left = most.is_given() ? integer_of(most) : -1;; --left) {
    if (!separator.is_given()) text = without_leading_space(text);
    if (!separator.is_given() && text.empty()) return parts;
    const std::size_t end = left == 0              ? kNowhere
                            : separator.is_given() ? text.find(text_of(separator))
                                                   : text.find_first_of(" \t\n\r\v\f");
    parts.emplace_back(text.substr(0, end));
    require_room(parts.size() * 2 * sizeof(Value));
    if (end == kNowhere) return parts;
    text.remove_prefix(end + (separator.is_given() ? text_of(separator).size() : 1));
  }
}

std::string replaced(std::string_view text, const Arguments& arguments) {
  const Value::List parts = split(text, arguments.get(1), arguments.get(3, "count"));
  const std::string with = as_text(arguments.get(2));
  require_room(parts.size() * with.size());
  std::string out = *parts[0].text();
  for (std::size_t i = 1; i < parts.size(); ++i) out.append(with) += *parts[i].text();
  return out;
}

std::string indented(std::string_view text, const Arguments& arguments) {
  const Value width = arguments.get(1, "width");
  const std::int64_t spaces = width.integer() != nullptr ? *width.integer() : 4;
  const std::string margin =
      width.text() != nullptr ? *width.text() : std::string(std::clamp(spaces, 0L, 1024L), ' ');
  std::string out = arguments.get(2, "first").is_true() ? margin : "";
  const Value::List lines = split(text, "\n", {});
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const bool has_margin = lines[i].is_true() || arguments.get(3, "blank").is_true();
    if (i > 0) out.append("\n") += has_margin ? margin : "";
    require_room(out.append(*lines[i].text()).size());
  }
  return out;
}

}  // namespace

std::optional<Value> apply_to_text(const std::string& name, const Arguments& arguments) {
  std::string text = as_text(arguments.get(0));
  const Value second = arguments.get(1, name == "split" ? "sep" : "chars");
  if (name == "string") return text;
  if (name == "trim" || name == "strip" || name == "lstrip" || name == "rstrip")
    return stripped(text, second, name != "rstrip", name != "lstrip");
  if (name == "upper") return with_case(text, text.size());
  if (name == "lower" || name == "capitalize") return with_case(text, name == "lower" ? 0 : 1);
  if (name == "split") return split(text, second, arguments.get(2, "maxsplit"));
  if (name == "replace") return replaced(text, arguments);
  if (name == "indent") return indented(text, arguments);
  if ((name != "startswith" && name != "endswith") || arguments.by_place.size() != 2)
    return std::nullopt;
  return std::ranges::any_of(second.list() != nullptr ? *second.list() : Value::List{second},
                             [&](const Value& part) {
                               return name == "startswith" ? text.starts_with(text_of(part))
                                                           : text.ends_with(text_of(part));
                             });
}

}  // namespace ampengine::lm::jinja
