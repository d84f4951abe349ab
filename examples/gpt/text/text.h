// Text files and UTF-8.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace gpt {

std::string in_quotes(const std::filesystem::path& file);

std::string read_bytes(const std::filesystem::path& file);
/// Replaces the file in one step, so that a kill leaves the old one or the new one.
void write_bytes(const std::filesystem::path& file, std::string_view bytes);

/// A file's text without its byte-order mark, with "\n" for every line end, and as UTF-8 where a
/// mark said UTF-16 or UTF-32. Throws if the file is missing, unreadable or empty.
std::string read_text(const std::filesystem::path& file);

/// The docs and sources under the project's folder.
std::string read_project(const std::filesystem::path& root);

/// Decodes as much of `from` as is valid, and leaves the rest in it.
std::u32string decode_utf8(std::string_view& from);
std::string encode_utf8(const std::u32string& symbols);

/// UTF-8 that is safe to print: control characters and stray bytes become U+FFFD.
std::string printable(std::string_view bytes);

}  // namespace gpt
