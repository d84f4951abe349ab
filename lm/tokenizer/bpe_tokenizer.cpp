#include "tokenizer/bpe_tokenizer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/text.h"
#include "tokenizer/pre_tokenizer.h"

namespace ampengine::lm {
namespace {

constexpr const char* kGpt2Pattern =
    R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

using Normalizers = decltype(TokenizerFiles::normalizers);

std::string normalized_by(const Normalizers& normalizers, std::string_view text) {
  std::string result(text);
  for (const auto& normalize : normalizers) result = normalize(result);
  return result;
}

/// Finds the leftmost added token, and of those the longest.
class AddedTokenFinder {
 public:
  AddedTokenFinder(const TokenizerFiles& files, bool normalized) {
    for (const auto& [given, token] : files.added) {
      if (token.normalized != normalized || given.empty()) continue;
      const std::string text = normalized ? normalized_by(files.normalizers, given) : given;
      by_first_byte_.at(static_cast<unsigned char>(text[0])).emplace_back(text, token);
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
        first_added_(files, /*normalized=*/false),
        second_added_(files, /*normalized=*/true),
        normalizers_(files.normalizers),
        metaspace_(files.metaspace),
        contents_(files.contents) {
    for (const std::string& pattern : files.patterns) splitters_.push_back(splitter_for(pattern));
    if (files.add_prefix_space) {
      splitters_.emplace_back([](std::string_view text, const UseWord& use) {
        use(text.starts_with(' ') ? std::string(text) : ' ' + std::string(text));
      });
    }
    if (files.gpt2_pattern) splitters_.push_back(splitter_for(kGpt2Pattern));

    for (const auto& [name, id] : files.model.vocabulary) spell(id, files.model.bytes_of(name));
    for (const auto& [text, token] : files.added) spell(added_[text] = token.id, text);
    adds_first_space_ = files.adds_first_space;
    special_ = files.special;
    start_ = files.start;
    for (const std::int32_t id : start_) {
      if (id < 0 || id >= size())
        throw std::runtime_error("the tokenizer's start token is unknown");
    }
    const auto end =
        added_.find(special_.contains("eos_token") ? special_.at("eos_token") : kGpt2End);
    if (end != added_.end()) end_ = end->second;
  }

  [[nodiscard]] Tokens encode(std::string_view text) const override {
    Tokens tokens;
    first_added_.split(text, tokens, [&](std::string_view part) {
      if (part.empty()) return;
      const std::string normal = normalized_by(normalizers_, part);
      second_added_.split(normal, tokens, [&](std::string_view plain) {
        if (plain.empty()) return;
        metaspace_ ? append_marked(plain, *metaspace_, tokens) : append_words(plain, 0, tokens);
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
      const std::size_t next = after_cut(text, cut);
      std::ranges::copy(encode(text.substr(next, end - next)), std::back_inserter(apart));
      if (apart == encode(text.substr(begin, end - begin))) return cut;
    }
    return 0;
  }

  void save(const std::filesystem::path& folder) const override {
    for (const auto& [name, bytes] : contents_) {
      create_directories((folder / name).parent_path());
      write_bytes(folder / name, bytes);
    }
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

  void append_marked(std::string_view text, const Metaspace& how, Tokens& tokens) const {
    std::string marked = replace_all(text, " ", kSpaceMark);
    const bool prepends = how.prepend == Metaspace::Prepend::kAlways ||
                          (how.prepend == Metaspace::Prepend::kFirst && tokens.empty());
    if (prepends && !marked.starts_with(kSpaceMark)) marked.insert(0, kSpaceMark);
    for (std::string_view rest = marked; !rest.empty();) {
      const std::string_view word = how.splits ? rest.substr(0, rest.find(kSpaceMark, 1)) : rest;
      bpe_.append_tokens(word, tokens);
      rest.remove_prefix(word.size());
    }
  }

  Bpe bpe_;
  AddedTokenFinder first_added_;
  AddedTokenFinder second_added_;
  Normalizers normalizers_;
  std::optional<Metaspace> metaspace_;
  std::vector<Splitter> splitters_;
  std::map<std::string, std::string> contents_;
};

}  // namespace

std::unique_ptr<Tokenizer> bpe_tokenizer(const TokenizerFiles& files) {
  return std::make_unique<BpeTokenizer>(files);
}

}  // namespace ampengine::lm
