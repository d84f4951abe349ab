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

#include "ampengine/lm/config/shape.h"

namespace ampengine::lm {

using Tokens = std::vector<std::int32_t>;

/// For one thread at a time.
class Tokenizer {
 public:
  Tokenizer() = default;
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  virtual ~Tokenizer() = default;

  /// Throws for a text that it has no tokens for.
  [[nodiscard]] virtual Tokens encode(std::string_view text) const = 0;
  /// A late place where `text`, whatever follows it, can be encoded in two parts with the same
  /// result. 0 if there is none. The second part starts at `after_cut`.
  [[nodiscard]] virtual std::size_t last_cut(std::string_view text) const = 0;
  /// `cut`, or the place after a space that `encode` will put back.
  [[nodiscard]] std::size_t after_cut(std::string_view text, std::size_t cut) const {
    return cut + (cut > 0 && adds_first_space_ && text.substr(cut).starts_with(' ') ? 1 : 0);
  }
  virtual void save(const std::filesystem::path& folder) const = 0;
  /// "characters", "bytes", "tokens", or "ids" where the tokens' text is not known.
  [[nodiscard]] virtual std::string unit() const = 0;

  [[nodiscard]] std::int64_t size() const { return std::ssize(spellings_); }
  /// An id that the model has and the tokenizer lacks gives no text.
  [[nodiscard]] std::string decode(std::span<const std::int32_t> tokens) const;
  /// Whether `encode` puts a space before a text, as SentencePiece does, which is no part of it.
  [[nodiscard]] bool adds_first_space() const { return adds_first_space_; }
  /// `encode`, after the tokens of `start()` unless the text begins with those.
  [[nodiscard]] Tokens encode_start(std::string_view text) const;
  /// What the model expects before a plain text, such as Llama's begin-of-text token.
  [[nodiscard]] const Tokens& start() const { return start_; }
  /// The end-of-text token.
  [[nodiscard]] std::optional<std::int32_t> end() const { return end_; }
  /// The tokens that are found in a text as they are spelt, such as "<|im_end|>", and their ids.
  [[nodiscard]] const std::map<std::string, std::int32_t>& added() const { return added_; }
  /// Such as "eos_token", and its text.
  [[nodiscard]] const std::map<std::string, std::string>& special() const { return special_; }

 protected:
  std::vector<std::string> spellings_;  ///< Each token's bytes.
  std::map<std::string, std::string> special_;
  std::map<std::string, std::int32_t> added_;
  bool adds_first_space_ = false;
  Tokens start_;
  std::optional<std::int32_t> end_;
};

/// The one in a model's folder. As in transformers, the model's type stands in for a class that the
/// tokenizer's files do not name; it is read from `model_folder`, or else from `folder`.
std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder,
                                          const std::filesystem::path& model_folder = {});

}  // namespace ampengine::lm
