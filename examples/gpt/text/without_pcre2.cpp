#include <stdexcept>

#include "text/pre_tokenizer.h"

void gpt::for_each_word(std::string_view /*text*/,
                        const std::function<void(std::string_view)>& /*use*/) {
  throw std::runtime_error(
      "this build has no PCRE2, which GPT-2's tokenizer needs; install it and configure again");
}
