// Hugging Face's BPE tokenizers. Added tokens are found first, the text between them is normalized
// and cut into words, and each word is merged into tokens.
#pragma once

#include <functional>
#include <map>

#include "tokenizer/bpe.h"

namespace ampengine::lm {

inline constexpr const char* kGpt2End = "<|endoftext|>";

struct AddedToken {
  std::int32_t id = 0;
  bool takes_space_before = false;
  bool takes_space_after = false;
  /// Such tokens are looked for second, in what the others leave.
  bool normalized = false;
};

/// SentencePiece's way with spaces: each becomes `kSpaceMark`.
struct Metaspace {
  /// Which stretches of text between added tokens get a mark in front, unless they have one.
  enum class Prepend : std::uint8_t { kNever, kFirst, kAlways };

  Prepend prepend = Prepend::kAlways;
  bool splits = true;  ///< Each mark starts a word.
};

/// What a model's tokenizer files say.
struct TokenizerFiles {
  BpeModel model;
  std::map<std::string, AddedToken> added;
  std::vector<std::function<std::string(std::string_view)>> normalizers;
  std::optional<Metaspace> metaspace;
  /// Regular expressions. Each cuts further the words that the one before it made.
  std::vector<std::string> patterns;
  /// Each of those words gets a space in front, unless it has one.
  bool add_prefix_space = false;
  /// Last of all, they are cut as GPT-2 cuts text.
  bool gpt2_pattern = true;
  /// Decoding drops a text's first space, which encoding has added.
  bool adds_first_space = false;
  Tokens start;
  /// Such as "eos_token", and its text.
  std::map<std::string, std::string> special;
  std::map<std::string, std::string> contents;  ///< Of the files, by name.
};

/// From tokenizer.json, or else vocab.json and merges.txt, with the files that may lie beside them.
/// Throws for any other kind of tokenizer.
TokenizerFiles read_tokenizer_files(const std::filesystem::path& folder,
                                    const std::filesystem::path& model_folder);

std::unique_ptr<Tokenizer> bpe_tokenizer(const TokenizerFiles& files);

}  // namespace ampengine::lm
