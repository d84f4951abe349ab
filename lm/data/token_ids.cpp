#include "data/token_ids.h"

#include <spdlog/fmt/fmt.h>

#include <array>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "base/text.h"

namespace ampengine::lm {
namespace {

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
  explicit IdsHeader(std::string& first_block, const std::filesystem::path& name) {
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

void read_ids(ByteReader bytes, std::int64_t limit, const UseIds& use,
              const std::function<void(std::uint64_t position)>& show) {
  const std::string name = in_quotes(bytes.name());
  std::string block = bytes.read();
  const IdsHeader header(block, bytes.name());
  std::size_t count = 0;
  for (; !block.empty(); block = bytes.read(), show(bytes.position())) {
    if (block.size() % header.width != 0) {
      throw std::runtime_error(name +
                               " ends inside a token id; if it holds no ids, read it by bytes");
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
}

}  // namespace ampengine::lm
