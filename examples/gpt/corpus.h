#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace gpt {

/// A file's text without its byte-order mark, with "\n" for every line end, and as UTF-8 where a
/// mark said UTF-16 or UTF-32. Throws if the file is missing, unreadable or empty.
std::string read_text(const std::filesystem::path& file);

/// The docs and sources under the project's folder.
std::string read_project(const std::filesystem::path& root);

/// A text as token numbers. The last tenth is kept for validation.
class Corpus {
 public:
  /// A text that is not UTF-8 is taken by bytes, whatever `by_bytes` says.
  Corpus(const std::string& text, bool by_bytes);

  [[nodiscard]] bool by_bytes() const { return by_bytes_; }
  [[nodiscard]] const char* unit() const { return by_bytes_ ? "bytes" : "characters"; }
  [[nodiscard]] std::int64_t size() const { return std::ssize(tokens_); }
  [[nodiscard]] std::int64_t vocabulary() const { return std::ssize(symbols_); }
  [[nodiscard]] std::span<const std::int32_t> training() const;
  [[nodiscard]] std::span<const std::int32_t> validation() const;

  /// Throws unless both parts hold a sequence of `context` tokens and the token after it.
  void require_context(std::int64_t context) const;

  /// UTF-8 that is safe to print: control characters and stray bytes become U+FFFD.
  [[nodiscard]] std::string printable(std::span<const std::int64_t> tokens) const;

 private:
  bool by_bytes_;
  std::u32string symbols_;  ///< Sorted; a token is a place in it.
  std::vector<std::int32_t> tokens_;
};

}  // namespace gpt
