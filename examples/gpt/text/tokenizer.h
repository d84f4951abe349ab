#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gpt {

using Tokens = std::vector<std::int32_t>;

inline constexpr std::int64_t kLargestVocabulary = 1 << 24;

class Tokenizer {
 public:
  Tokenizer() = default;
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  virtual ~Tokenizer() = default;

  /// Throws for a text that it has no tokens for.
  [[nodiscard]] virtual Tokens encode(std::string_view text) const = 0;
  /// A late place where `text`, whatever follows it, can be encoded in two parts with the same
  /// result. 0 if there is none.
  [[nodiscard]] virtual std::size_t last_cut(std::string_view text) const = 0;
  virtual void save(const std::filesystem::path& folder) const = 0;
  /// "characters", "bytes", "tokens", or "ids" where the tokens' text is not known.
  [[nodiscard]] virtual std::string unit() const = 0;

  [[nodiscard]] std::int64_t size() const { return std::ssize(spellings_); }
  /// An id that the model has and the tokenizer lacks gives no text.
  [[nodiscard]] std::string decode(std::span<const std::int32_t> tokens) const;
  /// What the model expects before a plain text, such as Llama's begin-of-text token.
  [[nodiscard]] const Tokens& start() const { return start_; }
  /// The end-of-text token.
  [[nodiscard]] std::optional<std::int32_t> end() const { return end_; }
  /// Such as "eos_token", and its text.
  [[nodiscard]] const std::map<std::string, std::string>& special() const { return special_; }

 protected:
  std::vector<std::string> spellings_;  ///< Each token's bytes.
  std::map<std::string, std::string> special_;
  Tokens start_;
  std::optional<std::int32_t> end_;
};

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

/// The one in a model's folder.
std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder);

}  // namespace gpt
