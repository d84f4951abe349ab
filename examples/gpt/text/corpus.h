#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace gpt {

/// A text as token numbers. The last tenth is kept for validation.
class Corpus {
 public:
  /// Throws unless both parts hold a sequence of `context` tokens and the token after it.
  Corpus(const std::string& text, const Tokenizer& tokenizer, std::int64_t context)
      : tokens_(tokenizer.encode(text)) {
    if (std::ssize(validation()) > context) return;
    throw std::runtime_error("the text is too short: it has " + std::to_string(size()) + " " +
                             tokenizer.unit() + ", and a context of " + std::to_string(context) +
                             " needs " + std::to_string(10 * (context + 1)));
  }

  [[nodiscard]] std::int64_t size() const { return std::ssize(tokens_); }
  [[nodiscard]] std::span<const std::int32_t> training() const {
    return std::span(tokens_).first(tokens_.size() - tokens_.size() / 10);
  }
  [[nodiscard]] std::span<const std::int32_t> validation() const {
    return std::span(tokens_).last(tokens_.size() / 10);
  }

 private:
  std::vector<std::int32_t> tokens_;
};

}  // namespace gpt
