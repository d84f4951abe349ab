#include "text/text.h"

#include <iconv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <vector>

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

std::string without_mark(std::string bytes, const fs::path& file) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return bytes.erase(0, 3);
  const std::string_view all = bytes;
  const bool utf32 = all.starts_with("\xFF\xFE\0\0"sv) || all.starts_with("\0\0\xFE\xFF"sv);
  if (!utf32 && !all.starts_with("\xFF\xFE") && !all.starts_with("\xFE\xFF")) return bytes;

  const char* encoding = utf32 ? "UTF-32" : "UTF-16";
  std::string_view rest = all;
  std::string text = convert(rest, encoding, "UTF-8");
  if (!rest.empty()) {
    throw std::runtime_error(in_quotes(file) + " is marked as " + encoding +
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

std::string in_quotes(const fs::path& file) { return "\"" + file.string() + "\""; }

std::string read_bytes(const fs::path& file) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(file.c_str(), "rb"),
                                                               std::fclose);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (stream && std::feof(stream.get()) == 0 && std::ferror(stream.get()) == 0) {
    bytes.append(block.data(), std::fread(block.data(), 1, block.size(), stream.get()));
  }
  if (!stream || std::ferror(stream.get()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + in_quotes(file));
  }
  return bytes;
}

void write_bytes(const fs::path& file, std::string_view bytes) {
  const fs::path temporary = file.string() + ".part";
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(temporary.c_str(), "wb"),
                                                               std::fclose);
  if (!stream || std::fwrite(bytes.data(), 1, bytes.size(), stream.get()) != bytes.size() ||
      std::fflush(stream.get()) != 0 || fsync(fileno(stream.get())) != 0 ||
      std::rename(temporary.c_str(), file.c_str()) != 0) {
    const int cause = errno;
    std::remove(temporary.c_str());
    throw std::system_error(cause, std::generic_category(), "cannot write " + in_quotes(file));
  }
}

std::string read_text(const fs::path& file) {
  std::string text = with_plain_line_ends(without_mark(read_bytes(file), file));
  if (text.empty()) throw std::runtime_error(in_quotes(file) + " is empty");
  return text;
}

std::string read_project(const fs::path& root) {
  std::vector<fs::path> files;
  for (const char* folder : {"docs", "examples", "include", "src"}) {
    if (!fs::is_directory(root / folder)) {
      throw std::runtime_error("the project's sources are no longer in " + in_quotes(root) +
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

std::string printable(std::string_view bytes) {
  constexpr char32_t kReplacement = 0xFFFD;
  std::u32string symbols = decode_utf8(bytes);
  while (!bytes.empty()) {
    bytes.remove_prefix(1);
    symbols += kReplacement + decode_utf8(bytes);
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
