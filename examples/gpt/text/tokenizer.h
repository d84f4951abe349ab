#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gpt {

class Tokenizer {
 public:
  Tokenizer() = default;
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  virtual ~Tokenizer() = default;

  /// Throws for a text that it has no tokens for.
  [[nodiscard]] virtual std::vector<std::int32_t> encode(std::string_view text) const = 0;
  virtual void save(const std::filesystem::path& folder) const = 0;
  /// "characters", "bytes" or "tokens".
  [[nodiscard]] virtual std::string unit() const = 0;

  [[nodiscard]] std::int64_t size() const { return std::ssize(spellings_); }
  [[nodiscard]] std::string decode(std::span<const std::int64_t> tokens) const;

 protected:
  std::vector<std::string> spellings_;  ///< Each token's bytes.
};

/// One token for each character or byte that `text` has. A text that is not UTF-8 is taken by
/// bytes, whatever `by_bytes` says.
std::unique_ptr<Tokenizer> tokenizer_for(std::string_view text, bool by_bytes);

/// The one in a model's folder.
std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder);

/// GPT-2's byte-pair encoding, from vocab.json and merges.txt, or else from tokenizer.json.
std::unique_ptr<Tokenizer> load_bpe(const std::filesystem::path& folder);

}  // namespace gpt
