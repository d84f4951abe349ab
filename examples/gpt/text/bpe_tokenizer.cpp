#include "text/bpe_tokenizer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "text/pre_tokenizer.h"
#include "text/text.h"

namespace gpt {
namespace {

constexpr const char* kGpt2Pattern =
    R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// Finds the leftmost added token, and of those the longest.
class AddedTokenFinder {
 public:
  AddedTokenFinder(const std::map<std::string, AddedToken>& all, bool normalized) {
    for (const auto& item : all) {
      if (item.second.normalized == normalized && !item.first.empty())
        by_first_byte_.at(static_cast<unsigned char>(item.first[0])).emplace_back(item);
    }
    for (auto& list : by_first_byte_)
      std::ranges::sort(list, std::greater(), [](const auto& item) { return item.first.size(); });
  }

  /// Appends the added tokens, and calls `between` for the text around them.
  void split(std::string_view text, Tokens& tokens, const UseWord& between) const {
    for (std::size_t i = 0; i < text.size();) {
      const auto& list = by_first_byte_.at(static_cast<unsigned char>(text[i]));
      const auto found = std::ranges::find_if(
          list, [&](const auto& item) { return text.substr(i).starts_with(item.first); });
      if (found == list.end()) {
        ++i;
        continue;
      }
      const auto& [spelling, token] = *found;
      const std::string_view before = text.substr(0, i);
      between(token.takes_space_before ? without_trailing_space(before) : before);
      tokens.push_back(token.id);
      text.remove_prefix(std::exchange(i, 0) + spelling.size());
      if (token.takes_space_after) text = without_leading_space(text);
    }
    between(text);
  }

 private:
  std::array<std::vector<std::pair<std::string, AddedToken>>, 0x100> by_first_byte_;
};

class BpeTokenizer final : public Tokenizer {
 public:
  explicit BpeTokenizer(const TokenizerFiles& files)
      : bpe_(files.model),
        first_added_(files.added, /*normalized=*/false),
        second_added_(files.added, /*normalized=*/true),
        contents_(files.contents) {
    for (const std::string& pattern : files.patterns) splitters_.push_back(splitter_for(pattern));
    if (files.add_prefix_space) {
      splitters_.emplace_back([](std::string_view text, const UseWord& use) {
        use(text.starts_with(' ') ? std::string(text) : ' ' + std::string(text));
      });
    }
    if (files.gpt2_pattern) splitters_.push_back(splitter_for(kGpt2Pattern));

    for (const auto& [name, id] : files.model.vocabulary) spell(id, bytes_of_token(name));
    for (const auto& [text, token] : files.added) spell(token.id, text);
    special_ = files.special;
    start_ = files.start;
    for (const std::int32_t id : start_) {
      if (id < 0 || id >= size())
        throw std::runtime_error("the tokenizer's start token is unknown");
    }
    if (files.special.contains("eos_token"))
      end_ = files.added.at(files.special.at("eos_token")).id;
  }

  [[nodiscard]] Tokens encode(std::string_view text) const override {
    Tokens tokens;
    first_added_.split(text, tokens, [&](std::string_view part) {
      second_added_.split(part, tokens, [&](std::string_view plain) {
        if (!plain.empty()) append_words(plain, 0, tokens);
      });
    });
    return tokens;
  }

  // Where words end depends on the model's own patterns. So this takes places beside white space,
  // and tries on the text around them whether a cut changes the tokens.
  [[nodiscard]] std::size_t last_cut(std::string_view text) const override {
    constexpr std::size_t kReach = 512;
    constexpr std::size_t kLongestSearch = 1 << 18;
    int tries_left = 32;
    const auto is_space = [&](std::size_t i) { return text[i] == ' ' || text[i] == '\n'; };
    if (text.size() <= 2 * kReach) return 0;
    for (std::size_t cut = text.size() - kReach - 1;
         cut > kReach && text.size() - cut < kLongestSearch && tries_left > 0; --cut) {
      if (is_space(cut) == is_space(cut - 1)) continue;
      --tries_left;
      const std::size_t begin = character_start(text, cut - kReach);
      const std::size_t end = character_start(text, cut + kReach);
      Tokens apart = encode(text.substr(begin, cut - begin));
      std::ranges::copy(encode(text.substr(cut, end - cut)), std::back_inserter(apart));
      if (apart == encode(text.substr(begin, end - begin))) return cut;
    }
    return 0;
  }

  void save(const std::filesystem::path& folder) const override {
    for (const auto& [name, bytes] : contents_) write_bytes(folder / name, bytes);
  }

  [[nodiscard]] std::string unit() const override { return "tokens"; }

 private:
  void spell(std::int32_t id, std::string bytes) {
    if (id < 0 || id >= kLargestVocabulary)
      throw std::runtime_error("the tokenizer has the token id " + std::to_string(id));
    if (id >= size()) spellings_.resize(static_cast<std::size_t>(id) + 1);
    spellings_[static_cast<std::size_t>(id)] = std::move(bytes);
  }

  void append_words(std::string_view text, std::size_t splitter, Tokens& tokens) const {
    if (splitter == splitters_.size()) return bpe_.append_tokens(text, tokens);
    splitters_[splitter](text,
                         [&](std::string_view word) { append_words(word, splitter + 1, tokens); });
  }

  Bpe bpe_;
  AddedTokenFinder first_added_;
  AddedTokenFinder second_added_;
  std::vector<Splitter> splitters_;
  std::map<std::string, std::string> contents_;
};

}  // namespace

std::unique_ptr<Tokenizer> bpe_tokenizer(const TokenizerFiles& files) {
  return std::make_unique<BpeTokenizer>(files);
}

}  // namespace gpt
