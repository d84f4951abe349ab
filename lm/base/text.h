// Whole files, and UTF-8.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace ampengine::lm {

std::string in_quotes(const std::filesystem::path& file);

/// In order of name, subfolders included, without what is hidden.
std::vector<std::filesystem::path> files_under(const std::filesystem::path& folder);
std::string read_bytes(const std::filesystem::path& file);
/// Replaces the file in one step, so that a kill leaves the old one or the new one.
void write_bytes(const std::filesystem::path& file, std::string_view bytes);

/// Converts as much of `from` as is valid between two of iconv's encodings, and leaves the rest.
std::string convert(std::string_view& from, const char* source, const char* target);
/// Decodes as much of `from` as is valid, and leaves the rest in it.
std::u32string decode_utf8(std::string_view& from);
std::string encode_utf8(const std::u32string& symbols);
/// Takes the first character off `text`, which is not empty.
std::string_view take_character(std::string_view& text);
/// Where the character that holds byte `place` starts.
std::size_t character_start(std::string_view text, std::size_t place);

/// UTF-8 that is safe to print: control characters and stray bytes become U+FFFD.
std::string printable(std::string_view bytes);
/// The printable start of a text, for a message.
std::string excerpt(std::string_view text);

/// For names, whose letters are ASCII.
std::string lower_case(std::string_view text);

std::string_view trimmed(std::string_view text);
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

}  // namespace ampengine::lm
