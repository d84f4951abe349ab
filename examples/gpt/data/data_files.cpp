#include "data/data_files.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <utility>

#include "run/json_file.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLongestLine = 16 << 20;

/// In order of name, subfolders included, without what is hidden.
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

std::vector<fs::path> project_files(const fs::path& root) {
  std::vector<fs::path> files;
  for (const char* folder : {"docs", "examples", "include", "src"}) {
    if (!fs::is_directory(root / folder)) {
      throw std::runtime_error("the project's sources are no longer in " + in_quotes(root) +
                               "; give a text with --data FILE");
    }
    for (const fs::path& file : files_under(root / folder)) {
      const fs::path type = file.extension();
      if (type == ".md" || type == ".h" || type == ".cpp" || type == ".cu") files.push_back(file);
    }
  }
  return files;
}

void refuse_containers(std::string_view start, const fs::path& name) {
  using std::string_view_literals::operator""sv;
  struct Signature {
    std::string_view bytes;
    const char* format;
    std::size_t offset = 0;
  };
  for (const Signature& each : {Signature{"PAR1\x15", "Parquet"},
                                {"ARROW1\0\0"sv, "Arrow"},
                                {"\x93NUMPY", "NumPy"},
                                {"PK\3\4", "zip"},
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

/// By the name or, for JSON Lines from a pipe or under another name, by the first line. Nothing
/// for an empty file.
std::optional<DataKind> kind_of(const fs::path& file, const fs::path& name, bool any_bytes) {
  std::string lower = name.filename().string();
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (lower.ends_with(".gz")) lower.resize(lower.size() - 3);
  const std::string start = ByteReader(file, name).read(512);
  if (start.empty()) return std::nullopt;
  if (!any_bytes) refuse_containers(start, name);
  if (!any_bytes && lower.ends_with(".bin")) return DataKind::kTokenIds;

  const std::string block = TextReader(ByteReader(file, name)).read();
  if (block.empty()) return std::nullopt;
  if (lower.ends_with(".jsonl") || lower.ends_with(".ndjson") || lower.ends_with(".json"))
    return DataKind::kSamples;
  const std::string_view text = without_leading_space(block);
  const std::string_view line = text.substr(0, text.find('\n'));
  const auto has = [&](const char* key) { return line.find(key) != std::string_view::npos; };
  const bool is_sample = line.starts_with('{') &&
                         (line.size() > block.size() / 2 || Json::accept(line)) &&
                         (has("\"text\"") || has("\"messages\"") || has("\"completion\""));
  return is_sample ? DataKind::kSamples : DataKind::kText;
}

/// Wider ids, read as 16-bit ones, have a tiny number in every second place and only there.
bool has_wide_ids(std::string_view block) {
  constexpr std::size_t kFewestBytes = 256;
  constexpr std::uint16_t kTiny = 3;  // vocabularies are under 2^18
  std::array<std::uint16_t, 2> largest{};
  for (std::size_t i = 0; i < block.size() / 2; ++i) {
    std::uint16_t word = 0;
    std::memcpy(&word, &block[2 * i], sizeof(word));
    largest.at(i % 2) = std::max(largest.at(i % 2), word);
  }
  return block.size() >= kFewestBytes && largest[1] <= kTiny && largest[0] > 4 * kTiny;
}

/// What llm.c's header of 256 int32 says. nanoGPT's files have none, and 16-bit ids.
struct IdsHeader {
  explicit IdsHeader(std::string& first_block, const fs::path& name) {
    constexpr std::size_t kSize = 1024;
    constexpr std::uint32_t kGpt2Magic = 20240520;
    constexpr std::uint32_t kLlama3Magic = 20240801;
    std::array<std::uint32_t, 3> words{};
    std::memcpy(words.data(), first_block.data(), std::min(sizeof(words), first_block.size()));
    const auto [magic, version, tokens] = words;
    if (magic != kGpt2Magic && magic != kLlama3Magic) {
      if (!has_wide_ids(first_block)) return;
      throw std::runtime_error(
          in_quotes(name) +
          " seems to hold 32- or 64-bit ids; save them as uint16, or with llm.c's header");
    }
    if (version != (magic == kGpt2Magic ? 1U : 7U))
      throw std::runtime_error(
          fmt::format("{} has the unknown version {} of llm.c's format", in_quotes(name), version));
    width = magic == kGpt2Magic ? 2 : 4;
    count = tokens;
    first_block.erase(0, kSize);
  }

  std::size_t width = 2;
  std::optional<std::size_t> count;
};

}  // namespace

DataFiles::DataFiles(const std::optional<fs::path>& data, const Options& options)
    : quiet_(options.quiet) {
  if (!data) {
    for (const fs::path& file : project_files(GPT_PROJECT_FOLDER)) add(file);
    return;
  }
  for (const fs::path& file : fs::is_directory(*data) ? files_under(*data) : std::vector{*data})
    add(file);
  const File* first = nullptr;
  for (const File& file : files_) {
    const std::optional<DataKind> kind = kind_of(file.path, file.name, options.any_bytes);
    if (!kind) continue;
    if (first != nullptr && kind != kind_) {
      throw std::runtime_error(
          in_quotes(first->name) + " and " + in_quotes(file.name) +
          " are not of one kind; a folder must hold only text, only JSON Lines or only .bin files");
    }
    first = first != nullptr ? first : &file;
    kind_ = *kind;
  }
  if (first == nullptr) throw std::runtime_error(in_quotes(*data) + " is empty");
  if (options.any_text) kind_ = DataKind::kText;
}

void DataFiles::add(const fs::path& data) {
  if (fs::is_regular_file(data)) return files_.push_back({.path = data, .name = data});
  ByteReader pipe(data, data);
  ScratchFile& copy = copy_of_pipe_.emplace();
  for (std::string block; !(block = pipe.read()).empty();) copy.append(block);
  files_.push_back({.path = copy.path(), .name = data});
}

void DataFiles::for_each_file(
    const std::function<void(ByteReader, const ShowPosition&)>& use) const {
  std::uint64_t total = 0;
  for (const File& file : files_) total += fs::file_size(file.path);
  Progress progress(quiet_ ? "" : "reading ");
  std::uint64_t done = 0;
  for (const File& file : files_) {
    use(ByteReader(file.path, file.name),
        [&](std::uint64_t position) { progress.show(done + position, total); });
    done += fs::file_size(file.path);
  }
}

void DataFiles::for_each_block(const std::function<void(std::string_view)>& use) const {
  for_each_file([&](ByteReader bytes, const ShowPosition& show) {
    TextReader text(std::move(bytes));
    for (std::string block; !(block = text.read()).empty(); show(text.position())) use(block);
  });
}

void DataFiles::for_each_line(const std::function<void(std::string_view)>& use) const {
  for_each_file([&](ByteReader bytes, const ShowPosition& show) {
    const std::string name = in_quotes(bytes.name());
    TextReader text(std::move(bytes));
    std::string line;
    std::int64_t number = 1;
    const auto refuse = [&](const std::string& cause) {
      throw std::runtime_error(fmt::format("{}, line {}: {}", name, number, cause));
    };
    const auto end_line = [&] {
      try {
        if (!without_leading_space(line).empty()) use(line);
      } catch (const std::system_error&) {
        throw;  // a full disk is not the line's fault
      } catch (const std::runtime_error& error) {
        refuse(error.what());
      }
      line.clear();
      ++number;
    };
    for (std::string block; !(block = text.read()).empty(); show(text.position())) {
      for (std::string_view rest = block; !rest.empty();) {
        const std::size_t end = rest.find('\n');
        line += rest.substr(0, end);
        if (line.size() > kLongestLine)
          refuse(fmt::format("it is longer than {} MiB", kLongestLine >> 20U));
        if (end == std::string_view::npos) break;
        end_line();
        rest.remove_prefix(end + 1);
      }
    }
    end_line();
  });
}

void DataFiles::for_each_ids(std::int64_t limit,
                             const std::function<void(std::span<const std::int32_t>)>& use) const {
  for_each_file([&](ByteReader bytes, const ShowPosition& show) {
    const std::string name = in_quotes(bytes.name());
    std::string block = bytes.read();
    const IdsHeader header(block, bytes.name());
    std::size_t count = 0;
    for (; !block.empty(); block = bytes.read(), show(bytes.position())) {
      if (block.size() % header.width != 0) {
        throw std::runtime_error(
            name + " ends inside a token id; if it holds no ids, give --tokens bytes");
      }
      std::vector<std::int32_t> ids;
      for (std::size_t i = 0; i < block.size(); i += header.width, ++count) {
        std::uint32_t id = 0;  // little-endian
        std::memcpy(&id, &block[i], header.width);
        if (std::cmp_greater_equal(id, limit)) {
          throw std::runtime_error(
              fmt::format("{} has the id {} as its token {}, but the vocabulary has only {}", name,
                          id, count + 1, limit));
        }
        ids.push_back(static_cast<std::int32_t>(id));
      }
      use(ids);
    }
    if (header.count.value_or(count) != count) {
      throw std::runtime_error(fmt::format("{} has {} tokens, but its header says {}", name, count,
                                           header.count.value_or(0)));
    }
  });
}

}  // namespace gpt
