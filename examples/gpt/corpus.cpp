#include "corpus.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <system_error>

namespace gpt {
namespace {

namespace fs = std::filesystem;
using std::string_view_literals::operator""sv;

/// Converts as much of `from` as is valid, and leaves the rest in it.
std::string convert(std::string_view& from, const char* source, const char* target) {
  iconv_t opened = iconv_open(target, source);
  if (reinterpret_cast<std::intptr_t>(opened) == -1) {
    throw std::system_error(errno, std::generic_category(),
                            std::string("cannot convert ") + source);
  }
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string to(from.size() * 4, '\0');
  char* in = const_cast<char*>(from.data());  // iconv does not write to it
  char* out = to.data();
  std::size_t in_left = from.size();
  std::size_t out_left = to.size();
  iconv(converter.get(), &in, &in_left, &out, &out_left);
  from.remove_prefix(from.size() - in_left);
  to.resize(to.size() - out_left);
  return to;
}

std::u32string decode_utf8(std::string_view& from) {
  const std::string wide = convert(from, "UTF-8", "WCHAR_T");
  std::u32string symbols(wide.size() / sizeof(char32_t), 0);
  std::memcpy(symbols.data(), wide.data(), wide.size());
  return symbols;
}

std::string encode_utf8(const std::u32string& symbols) {
  std::string_view wide(reinterpret_cast<const char*>(symbols.data()),
                        symbols.size() * sizeof(char32_t));
  return convert(wide, "WCHAR_T", "UTF-8");
}

std::string quoted(const fs::path& file) { return "\"" + file.string() + "\""; }

std::string read_bytes(const fs::path& file) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(file.c_str(), "rb"),
                                                               std::fclose);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (stream && std::feof(stream.get()) == 0 && std::ferror(stream.get()) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), stream.get()));
  }
  if (!stream || std::ferror(stream.get()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + quoted(file));
  }
  return bytes;
}

std::string without_mark(std::string bytes, const fs::path& file) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return bytes.erase(0, 3);
  const std::string_view all = bytes;
  const bool utf32 = all.starts_with("\xFF\xFE\0\0"sv) || all.starts_with("\0\0\xFE\xFF"sv);
  if (!utf32 && !all.starts_with("\xFF\xFE") && !all.starts_with("\xFE\xFF")) return bytes;

  const char* encoding = utf32 ? "UTF-32" : "UTF-16";
  std::string_view rest = all;
  std::string text = convert(rest, encoding, "UTF-8");
  if (!rest.empty()) {
    throw std::runtime_error(quoted(file) + " is marked as " + encoding +
                             " but is damaged at byte " + std::to_string(all.size() - rest.size()) +
                             "; save it as UTF-8");
  }
  return text;
}

std::string with_plain_line_ends(std::string text) {
  std::size_t kept = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && i + 1 < text.size() && text[i + 1] == '\n') continue;
    text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
  return text;
}

}  // namespace

std::string read_text(const fs::path& file) {
  std::string text = with_plain_line_ends(without_mark(read_bytes(file), file));
  if (text.empty()) throw std::runtime_error(quoted(file) + " is empty; --data needs some text");
  return text;
}

std::string read_project(const fs::path& root) {
  std::vector<fs::path> files;
  for (const char* folder : {"docs", "examples", "include", "src"}) {
    if (!fs::is_directory(root / folder)) {
      throw std::runtime_error("the project's sources are no longer in " + quoted(root) +
                               "; give a text with --data FILE");
    }
    for (const auto& entry : fs::recursive_directory_iterator(root / folder)) {
      const fs::path type = entry.path().extension();
      const bool is_text = type == ".md" || type == ".h" || type == ".cpp" || type == ".cu";
      if (is_text && entry.is_regular_file()) files.push_back(entry.path());
    }
  }
  std::ranges::sort(files);
  std::string text;
  for (const fs::path& file : files) text += with_plain_line_ends(read_bytes(file));
  return text;
}

Corpus::Corpus(const std::string& text, bool by_bytes) : by_bytes_(by_bytes) {
  std::u32string symbols;
  if (!by_bytes_) {
    std::string_view rest = text;
    symbols = decode_utf8(rest);
    by_bytes_ =
        !rest.empty() || std::ranges::any_of(symbols, [](char32_t c) { return c > 0x10FFFF; });
  }
  if (by_bytes_) {
    symbols.clear();
    for (const char byte : text) symbols.push_back(static_cast<unsigned char>(byte));
  }
  std::vector<std::int32_t> token_of(by_bytes_ ? 0x100 : 0x110000, -1);
  for (const char32_t symbol : symbols) token_of[symbol] = 0;
  for (char32_t symbol = 0; symbol < token_of.size(); ++symbol) {
    if (token_of[symbol] < 0) continue;
    token_of[symbol] = static_cast<std::int32_t>(symbols_.size());
    symbols_.push_back(symbol);
  }
  tokens_.reserve(symbols.size());
  for (const char32_t symbol : symbols) tokens_.push_back(token_of[symbol]);
}

std::span<const std::int32_t> Corpus::training() const {
  return std::span(tokens_).first(tokens_.size() - tokens_.size() / 10);
}

std::span<const std::int32_t> Corpus::validation() const {
  return std::span(tokens_).last(tokens_.size() / 10);
}

void Corpus::require_context(std::int64_t context) const {
  if (std::ssize(validation()) > context) return;
  throw std::runtime_error("the text is too short: it has " + std::to_string(size()) + " " +
                           unit() + ", and a context of " + std::to_string(context) + " needs " +
                           std::to_string(10 * (context + 1)));
}

std::string Corpus::printable(std::span<const std::int64_t> tokens) const {
  constexpr char32_t kReplacement = 0xFFFD;
  std::u32string symbols;
  for (const std::int64_t token : tokens) symbols += symbols_.at(static_cast<std::size_t>(token));
  if (by_bytes_) {
    const std::string bytes(symbols.begin(), symbols.end());
    symbols.clear();
    for (std::string_view rest = bytes; !rest.empty();) {
      symbols += decode_utf8(rest);
      if (rest.empty()) break;
      symbols += kReplacement;
      rest.remove_prefix(1);
    }
  }
  std::ranges::replace_if(
      symbols,
      [](char32_t c) {
        return (c < 0x20 && c != '\n' && c != '\t') || (c >= 0x7F && c < 0xA0) || c > 0x10FFFF;
      },
      kReplacement);
  return encode_utf8(symbols);
}

}  // namespace gpt
