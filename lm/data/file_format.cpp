#include "data/file_format.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/text.h"
#include "base/text_reader.h"

namespace ampengine::lm {
namespace {

void refuse_containers(std::string_view start, const std::filesystem::path& name) {
  using std::string_view_literals::operator""sv;
  struct Signature {
    std::string_view bytes;
    const char* format;
    std::size_t offset = 0;
  };
  for (const Signature& each : {Signature{"ARROW1\0\0"sv, "Arrow"},
                                {"\x93NUMPY", "NumPy"},
                                {"PK\3\4", "zip or xlsx"},
                                {"\x28\xB5\x2F\xFD", "zstd"},
                                {"\xFD"
                                 "7zXZ",
                                 "xz"},
                                {"1AY&SY", "bzip2", 4},
                                {"ustar\0"sv, "tar", 257},
                                {"ustar  \0"sv, "tar", 257}}) {
    if (!start.substr(std::min(each.offset, start.size())).starts_with(each.bytes)) continue;
    throw std::runtime_error(
        fmt::format("{} is in the {} format; unpack it, or export it as JSON Lines",
                    in_quotes(name), each.format));
  }
}

/// `{"key":`, perhaps inside lists.
bool starts_as_json(std::string_view text) {
  const auto skip = [&](char wanted) {
    text = without_leading_space(text);
    if (!text.starts_with(wanted)) return false;
    text.remove_prefix(1);
    return true;
  };
  while (skip('[')) continue;
  if (!skip('{') || !skip('"')) return false;
  text.remove_prefix(std::min(text.find('"'), text.size()));
  return skip('"') && skip(':');
}

/// A short word or two, as a column's name is. Prose has a space after its commas.
bool is_column_name(std::string_view cell) {
  constexpr std::size_t kLongest = 40;
  if (cell.size() >= 2 && cell.front() == '"' && cell.back() == '"')
    cell = cell.substr(1, cell.size() - 2);
  const auto fits = [](unsigned char c) {
    return std::isalnum(c) != 0 || c >= 0x80 || std::string_view("_-. ").find(char(c)) < 4;
  };
  return !cell.empty() && cell.size() <= kLongest && cell[0] != ' ' &&
         std::ranges::count(cell, ' ') <= 1 && std::ranges::all_of(cell, fits);
}

/// Two or more short cells, of which one is a name that data sets use.
bool is_usual_header(std::string_view line, char separator) {
  constexpr std::array<std::string_view, 11> kUsual = {
      "prompt",   "completion", "instruction", "input",    "output",       "response",
      "question", "answer",     "text",        "messages", "conversations"};
  bool has_usual = false;
  for (std::size_t begin = 0, end = 0; begin <= line.size(); begin = end + 1) {
    end = std::min(line.find(separator, begin), line.size());
    std::string cell = lower_case(trimmed(line.substr(begin, end - begin)));
    std::erase(cell, '"');
    if (std::ranges::count(cell, ' ') > 1) return false;
    has_usual = has_usual || std::ranges::count(kUsual, cell) > 0;
  }
  return has_usual && line.find(separator) != std::string_view::npos;
}

/// A usual header with cells below it; or a line of two or more names, and then a row with as many
/// cells.
bool starts_as_table(std::string_view text, char separator) {
  text.remove_prefix(std::min(text.find_first_not_of(" \n"), text.size()));
  const std::size_t header_end = text.find('\n');
  if (header_end == std::string_view::npos) return false;
  const bool is_markdown = text.starts_with('|');
  if (!is_markdown && is_usual_header(text.substr(0, header_end), separator) &&
      text.find(separator, header_end) < text.find('\n', header_end + 1))
    return true;
  std::size_t names = 0;
  std::size_t cells = 0;
  for (std::size_t begin = 0, end = 0; begin <= header_end; begin = end + 1, ++cells) {
    end = std::min(text.find(separator, begin), header_end);
    if (end > begin && !is_column_name(text.substr(begin, end - begin))) return false;
    names += end > begin ? 1 : 0;
  }
  bool in_quote = false;
  for (const char c : text.substr(header_end + 1)) {
    if (c == '\n' && !in_quote) break;
    in_quote = in_quote != (c == '"');
    cells -= c == separator && !in_quote ? 1 : 0;
  }
  return names >= 2 && cells == 1;
}

}  // namespace

FileFormat format_of(const std::filesystem::path& file, const std::filesystem::path& name,
                     const DataOptions& options) {
  std::filesystem::path lower = lower_case(name.filename().string());
  const std::string type = (lower.extension() == ".gz" ? lower.stem() : lower).extension();
  const std::string start = ByteReader(file, name).read(512);
  if (start.empty()) return FileFormat::kEmpty;
  if (options.as_text) return FileFormat::kText;
  if (!options.by_bytes) refuse_containers(start, name);
  if (!options.by_bytes && type == ".bin") return FileFormat::kTokenIds;
  if (type == ".parquet" || start.starts_with("PAR1\x15")) return FileFormat::kParquet;

  const std::string block = TextReader(ByteReader(file, name)).read();
  if (block.empty()) return FileFormat::kEmpty;
  if (type == ".jsonl" || type == ".ndjson" || type == ".json" || starts_as_json(block))
    return FileFormat::kJson;
  const auto& [prompt, completion, text, messages] = options.columns;
  const auto separates = [&](char each) { return starts_as_table(block, each); };
  const bool is_table = type == ".csv" || type == ".tsv" || block.starts_with("sep=") ||
                        !(prompt + text + messages).empty() ||
                        std::ranges::any_of(std::string_view(",;\t|"), separates);
  return is_table ? FileFormat::kTable : FileFormat::kText;
}

}  // namespace ampengine::lm
