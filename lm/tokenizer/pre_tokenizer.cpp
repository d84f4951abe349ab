#include "tokenizer/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>
#include <stdexcept>

#include "base/text.h"

namespace ampengine::lm {
namespace {

/// Spells out `\s` as Unicode's White_Space. PCRE2's own also takes U+180E, which the reference
/// does not.
std::string with_unicode_space(const std::string& pattern) {
  const std::string space = R"(\t-\r\x{85}\p{Z})";
  std::string result;
  bool in_class = false;
  for (std::size_t i = 0; i < pattern.size();) {
    const std::string item = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    i += item.size();
    if (item == "[" || item == "]") in_class = item == "[";
    result += item == "\\s"                ? (in_class ? space : "[" + space + "]")
              : item == "\\S" && !in_class ? "[^" + space + "]"
                                           : item;
  }
  return result;
}

}  // namespace

Splitter splitter_for(const std::string& pattern) {
  if (pattern.find("&&") != std::string::npos)  // PCRE2 would take it for two characters
    throw std::runtime_error(
        "the tokenizer's pattern intersects classes with &&, which is not implemented");
  const std::string source = with_unicode_space(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  // As in the reference's Oniguruma, ^ and $ match at every line.
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) {
    throw std::runtime_error("PCRE2 cannot compile the tokenizer's pattern \"" + excerpt(pattern) +
                             "\": error " + std::to_string(error));
  }
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // without it, matching is only slower
  const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                pcre2_match_data_free);
  return [code, match](std::string_view text, const UseWord& use) {
    // A search that has found the empty string goes on one character later.
    for (std::size_t start = 0, from = 0; start < text.size();) {
      // The first call checks the whole text's encoding.
      const int status =
          pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                      from > 0 ? PCRE2_NO_UTF_CHECK : 0, match.get(), nullptr);
      if (status == PCRE2_ERROR_NOMATCH) return use(text.substr(start));
      if (status <= PCRE2_ERROR_UTF8_ERR1 && status >= PCRE2_ERROR_UTF8_ERR21) {
        throw std::runtime_error(
            "the model's tokenizer needs UTF-8, and the text is something else; save it as UTF-8");
      }
      if (status < 0)
        throw std::runtime_error("the text cannot be cut into words: PCRE2 error " +
                                 std::to_string(status));
      const std::size_t begin = pcre2_get_ovector_pointer(match.get())[0];
      const std::size_t end = pcre2_get_ovector_pointer(match.get())[1];
      if (begin > start) use(text.substr(start, begin - start));
      if (end > begin) use(text.substr(begin, end - begin));
      from = start = end;
      if (std::string_view rest = text.substr(end); end == begin && !rest.empty())
        from += take_character(rest).size();
    }
  };
}

}  // namespace ampengine::lm
