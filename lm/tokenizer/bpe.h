// Byte-pair encoding of one word.
#pragma once

#include <array>
#include <unordered_map>

#include "ampengine/lm/tokenizer/tokenizer.h"

namespace ampengine::lm {

/// Tokens are named as the files spell them.
struct BpeModel {
  std::unordered_map<std::string, std::int32_t> vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;
  /// Stands for a byte that the vocabulary lacks. If empty, such a byte is dropped.
  std::string unknown;
  /// A word that is in the vocabulary is one token, whatever the merges would make of it.
  bool ignore_merges = false;
  /// Off, merges start from a word's bytes, as in GPT-2. On, they start from its characters, as in
  /// SentencePiece, and one that the vocabulary lacks becomes the tokens "<0x00>" to "<0xFF>".
  bool byte_fallback = false;

  /// The bytes that the token of this name stands for.
  [[nodiscard]] std::string bytes_of(std::string_view name) const;
};

/// SentencePiece writes a space as this character.
inline constexpr std::string_view kSpaceMark = "\u2581";

std::string replace_all(std::string_view text, std::string_view part, std::string_view with);

/// For one thread at a time, since it remembers recent words.
class Bpe {
 public:
  explicit Bpe(const BpeModel& model);

  void append_tokens(std::string_view word, Tokens& tokens) const;

 private:
  struct Rule {
    std::size_t rank;
    std::int32_t token;
  };

  [[nodiscard]] Tokens first_tokens(std::string_view word) const;
  [[nodiscard]] Tokens merge(std::string_view word) const;

  std::array<std::int32_t, 0x100> byte_tokens_{};
  std::unordered_map<std::string, std::int32_t> character_tokens_;  ///< With `byte_fallback`.
  std::unordered_map<std::uint64_t, Rule> rules_;
  std::unordered_map<std::string, std::int32_t> whole_words_;
  mutable std::unordered_map<std::string, Tokens> remembered_;
};

}  // namespace ampengine::lm
