// Byte-pair encoding of one word.
#pragma once

#include <array>
#include <unordered_map>

#include "text/tokenizer.h"

namespace gpt {

/// Tokens are named as the files spell them.
struct BpeModel {
  std::unordered_map<std::string, std::int32_t> vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;
  /// Stands for a byte that the vocabulary lacks. If empty, such a byte is dropped.
  std::string unknown;
  /// A word that is in the vocabulary is one token, whatever the merges would make of it.
  bool ignore_merges = false;
};

/// The bytes that a token of this name stands for.
std::string bytes_of_token(std::string_view name);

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

  [[nodiscard]] Tokens merge(std::string_view word) const;

  std::array<std::int32_t, 0x100> byte_tokens_{};
  std::unordered_map<std::uint64_t, Rule> rules_;
  std::unordered_map<std::string, std::int32_t> whole_words_;
  mutable std::unordered_map<std::string, Tokens> remembered_;
};

}  // namespace gpt
