// Hugging Face's byte-level BPE tokenizers. Added tokens are found first, the text between them is
// cut into words, and each word's bytes are merged.
#pragma once

#include <map>

#include "text/bpe.h"

namespace gpt {

struct AddedToken {
  std::int32_t id = 0;
  bool takes_space_before = false;
  bool takes_space_after = false;
  /// Such tokens are looked for second, in what the others leave.
  bool normalized = false;
};

/// What a model's tokenizer files say.
struct TokenizerFiles {
  BpeModel model;
  std::map<std::string, AddedToken> added;
  /// Regular expressions. Each cuts further the words that the one before it made.
  std::vector<std::string> patterns;
  /// Each of those words gets a space in front, unless it has one.
  bool add_prefix_space = false;
  /// Last of all, they are cut as GPT-2 cuts text.
  bool gpt2_pattern = true;
  Tokens start;
  /// Such as "eos_token", and its text.
  std::map<std::string, std::string> special;
  std::map<std::string, std::string> contents;  ///< Of the files, by name.
};

/// From tokenizer.json, or else vocab.json and merges.txt, with the files that may lie beside them.
/// Throws for any other kind of tokenizer.
TokenizerFiles read_tokenizer_files(const std::filesystem::path& folder);

std::unique_ptr<Tokenizer> bpe_tokenizer(const TokenizerFiles& files);

}  // namespace gpt
