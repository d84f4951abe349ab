// The tokenizers of models that are trained from scratch.
#pragma once

#include "ampengine/lm/tokenizer/tokenizer.h"

namespace ampengine::lm {

/// The characters and bytes that a text has.
class Alphabet {
 public:
  explicit Alphabet(bool by_bytes);

  /// The next part of the text, which may end inside a character.
  void add(std::string_view text);
  /// One token for each character or, if asked or the text is not UTF-8, for each byte.
  [[nodiscard]] std::unique_ptr<Tokenizer> tokenizer() const;

 private:
  bool by_bytes_;
  std::string pending_;
  std::vector<bool> bytes_;
  std::vector<bool> characters_;
};

/// For tokens that come without a tokenizer. It reads and writes them as decimal numbers.
std::unique_ptr<Tokenizer> id_tokenizer(std::int64_t size);

}  // namespace ampengine::lm
