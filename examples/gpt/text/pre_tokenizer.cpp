#include "text/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace gpt {
namespace {

const pcre2_code* pattern() {
  static const std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> compiled = [] {
    // Unicode's White_Space. PCRE2's own \s also takes U+180E, which the reference does not.
    const std::string space = R"(\t-\r\x{85}\p{Z})";
    const std::string source = R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\p{L}\p{N})" + space +
                               "]+|[" + space + "]+(?![^" + space + "])|[" + space + "]+";
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                     PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr);
    if (code == nullptr) throw std::runtime_error("this PCRE2 was built without Unicode support");
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // without it, matching is only slower
    return std::unique_ptr<pcre2_code, void (*)(pcre2_code*)>(code, pcre2_code_free);
  }();
  return compiled.get();
}

}  // namespace

void for_each_word(std::string_view text, const std::function<void(std::string_view)>& use) {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  for (std::size_t start = 0; start < text.size();) {
    // The first call checks the whole text's encoding.
    const int status =
        pcre2_match(pattern(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start,
                    start > 0 ? PCRE2_NO_UTF_CHECK : 0, match.get(), nullptr);
    if (status <= PCRE2_ERROR_UTF8_ERR1 && status >= PCRE2_ERROR_UTF8_ERR21) {
      throw std::runtime_error(
          "the model's tokenizer needs UTF-8, and the text is something else; save it as UTF-8");
    }
    if (status < 0)
      throw std::runtime_error("the text cannot be cut into words: PCRE2 error " +
                               std::to_string(status));
    const std::size_t end = pcre2_get_ovector_pointer(match.get())[1];
    use(text.substr(start, end - start));
    start = end;
  }
}

}  // namespace gpt
