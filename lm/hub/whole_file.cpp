#include "hub/whole_file.h"

#include <algorithm>
#include <cstring>

#include "base/file_names.h"
#include "base/json_file.h"

namespace ampengine::lm {
namespace {

namespace fs = std::filesystem;

bool is_web_page(std::string_view bytes) {
  const std::string start = lower_case(bytes);
  return without_leading_space(start).starts_with('<') &&
         (start.find("<html") != std::string::npos || start.find("<!doctype") != std::string::npos);
}

/// Whether the last tensor ends where the file does.
bool is_whole_safetensors(const fs::path& file) {
  constexpr std::uint64_t kLongestHeader = 100'000'000;
  ByteReader bytes(file, file);
  std::uint64_t header_size = 0;
  const std::string first = bytes.read(sizeof(header_size));
  std::memcpy(&header_size, first.data(), first.size());
  if (header_size > kLongestHeader) return false;
  std::uint64_t data_size = 0;
  for (const Json& tensor : parse_json(bytes.read(header_size))) {
    for (const Json& offset : field(tensor, "data_offsets"))
      data_size = std::max(data_size, offset.get<std::uint64_t>());
  }
  return fs::file_size(file) == sizeof(header_size) + header_size + data_size;
}

/// Nearly every token comes from a merge, other than single bytes and special tokens.
bool lacks_merges(const fs::path& merges, const Json& vocabulary) {
  std::int64_t merged = -0x100;
  for (const auto& item : vocabulary.items()) merged += item.key().starts_with('<') ? 0 : 1;
  return 4 * (std::ranges::count(read_bytes(merges), '\n') + 1) < 3 * merged;
}

}  // namespace

std::string fault_in(const fs::path& download, const fs::path& target) {
  const std::string start = ByteReader(download, download).read(512);
  if (start.empty()) return "empty";
  if (is_web_page(start)) return "a web page";
  try {
    if (target.extension() == ".safetensors" && !is_whole_safetensors(download))
      return "cut short, or no safetensors file";
    if (target.extension() == ".json" && !parse_json(read_text(download)).is_object())
      return "no JSON object";
    const fs::path vocabulary = target.parent_path() / kVocabularyFile;
    if (target.filename() == kMergesFile &&
        lacks_merges(download, read_json_if_present(vocabulary)))
      return "cut short: it has too few merges for the vocabulary";
  } catch (const Json::exception& error) {
    return "cut short or damaged: " + cause_of(error);
  }
  return "";
}

}  // namespace ampengine::lm
