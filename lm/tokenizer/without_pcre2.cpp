#include <stdexcept>

#include "tokenizer/pre_tokenizer.h"

ampengine::lm::Splitter ampengine::lm::splitter_for(const std::string& /*pattern*/) {
  throw std::runtime_error(
      "this build has no PCRE2, which the model's tokenizer needs; install it and configure again");
}
