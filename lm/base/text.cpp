#include "base/text.h"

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

namespace ampengine::lm {
namespace {

namespace fs = std::filesystem;

/// Unicode's White_Space.
constexpr std::array<std::string_view, 25> kSpaces = {
    " ",      "\t",     "\n",     "\v",     "\f",     "\r",     "\u0085", "\u00A0", "\u1680",
    "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006", "\u2007", "\u2008",
    "\u2009", "\u200A", "\u2028", "\u2029", "\u202F", "\u205F", "\u3000"};

/// Whether a byte of UTF-8 is not a character's first.
bool continues(unsigned char byte) { return (byte & 0xC0U) == 0x80; }

}  // namespace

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

std::string in_quotes(const fs::path& file) { return "\"" + file.string() + "\""; }

std::vector<fs::path> files_under(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with('.')) continue;
    if (entry.is_directory()) {
      std::ranges::copy(files_under(entry.path()), std::back_inserter(files));
    } else if (entry.is_regular_file() || !entry.exists()) {  // a broken link is reported later
      files.push_back(entry.path());
    }
  }
  std::ranges::sort(files);
  return files;
}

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

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  return printable(text.substr(0, kLongest)) + (text.size() > kLongest ? "..." : "");
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::string_view trimmed(std::string_view text) {
  return without_leading_space(without_trailing_space(text));
}

std::string_view without_leading_space(std::string_view text) {
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : kSpaces)
      text.remove_prefix(text.starts_with(space) ? space.size() : 0);
  }
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : kSpaces)
      text.remove_suffix(text.ends_with(space) ? space.size() : 0);
  }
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

std::string_view take_character(std::string_view& text) {
  std::size_t size = 1;
  while (size < text.size() && continues(text[size])) ++size;
  const std::string_view character = text.substr(0, size);
  text.remove_prefix(size);
  return character;
}

std::size_t character_start(std::string_view text, std::size_t place) {
  for (int back = 0; back < 3 && place > 0 && continues(text[place]); ++back) --place;
  return place;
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

}  // namespace ampengine::lm
