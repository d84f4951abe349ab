// Reads files a block at a time, so that memory does not grow with them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace ampengine::lm {

/// A file's bytes or, if it is gzipped, those that it holds.
class ByteReader {
 public:
  static constexpr std::size_t kBlockSize = 1 << 18;

  /// Errors call it `name`.
  ByteReader(const std::filesystem::path& file, std::filesystem::path name);

  /// Fewer than `size` only at the end. Throws if the file is unreadable, or a damaged gzip file.
  std::string read(std::size_t size = kBlockSize);
  /// How much of the file itself has been read.
  [[nodiscard]] std::uint64_t position() const;
  [[nodiscard]] const std::filesystem::path& name() const { return name_; }

 private:
  std::filesystem::path name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> stream_;
};

/// A file's text without its byte-order mark, with "\n" for every line end, and as UTF-8 where a
/// mark said UTF-16 or UTF-32.
class TextReader {
 public:
  explicit TextReader(ByteReader bytes);

  /// Empty only at the end. A block may end inside a character.
  std::string read();
  [[nodiscard]] std::uint64_t position() const { return bytes_.position(); }

 private:
  std::string read_utf8();

  ByteReader bytes_;
  std::string pending_;
  std::uint64_t converted_ = 0;     ///< Bytes before `pending_`.
  const char* encoding_ = nullptr;  ///< Null: the bytes pass as they are.
  bool after_return_ = false;
};

/// All that a `TextReader` reads. Throws if the file is missing, unreadable or empty.
std::string read_text(const std::filesystem::path& file);

}  // namespace ampengine::lm
