#include <algorithm>
#include <array>
#include <queue>
#include <sstream>
#include <unordered_map>

#include "run/json_file.h"
#include "text/pre_tokenizer.h"
#include "text/tokenizer.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;
using Vocabulary = std::unordered_map<std::string, std::int32_t>;
using Merges = std::vector<std::pair<std::string, std::string>>;

constexpr std::string_view kEndOfText = "<|endoftext|>";

/// The files spell each byte as a visible character: itself, or else the next one from U+0100 on.
std::u32string visible_bytes() {
  std::u32string visible;
  char32_t next = 0x100;
  for (char32_t byte = 0; byte < 0x100; ++byte) {
    visible += (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD) ? byte : next++;
  }
  return visible;
}

class Bpe final : public Tokenizer {
 public:
  Bpe(Vocabulary vocabulary, Merges merges)
      : vocabulary_(std::move(vocabulary)), merges_(std::move(merges)) {
    const std::u32string visible = visible_bytes();
    for (std::size_t byte = 0; byte < visible.size(); ++byte)
      byte_tokens_.at(byte) = token(encode_utf8({visible[byte]}));
    spellings_.resize(vocabulary_.size());
    for (const auto& [name, id] : vocabulary_) {
      if (id < 0 || id >= size()) throw std::runtime_error("the vocabulary's ids have gaps");
      std::string_view rest = name;
      for (const char32_t symbol : decode_utf8(rest)) {
        const std::size_t byte = visible.find(symbol);
        spellings_[static_cast<std::size_t>(id)] +=
            byte < visible.size() ? std::string(1, static_cast<char>(byte)) : encode_utf8({symbol});
      }
    }
    for (std::size_t rank = 0; rank < merges_.size(); ++rank) {
      const auto& [left, right] = merges_[rank];
      rules_[key(token(left), token(right))] = {.rank = rank, .token = token(left + right)};
    }
  }

  [[nodiscard]] std::vector<std::int32_t> encode(std::string_view text) const override {
    std::unordered_map<std::string_view, std::vector<std::int32_t>> known;
    std::vector<std::int32_t> tokens;
    const auto special = vocabulary_.find(std::string(kEndOfText));
    while (true) {
      const std::size_t end =
          special != vocabulary_.end() ? text.find(kEndOfText) : std::string_view::npos;
      for_each_word(text.substr(0, end), [&](std::string_view word) {
        std::vector<std::int32_t>& merged = known[word];
        if (merged.empty()) merged = merge(word);
        tokens.insert(tokens.end(), merged.begin(), merged.end());
      });
      if (end == std::string_view::npos) return tokens;
      tokens.push_back(special->second);
      text.remove_prefix(end + kEndOfText.size());
    }
  }

  void save(const fs::path& folder) const override {
    std::string lines = "#version: 0.2\n";
    for (const auto& [left, right] : merges_)
      lines.append(left).append(" ").append(right).append("\n");
    write_bytes(folder / "merges.txt", lines);
    write_json(folder / "vocab.json", vocabulary_, -1);
  }

  [[nodiscard]] std::string unit() const override { return "tokens"; }

 private:
  struct Rule {
    std::size_t rank;
    std::int32_t token;
  };

  static std::uint64_t key(std::int32_t left, std::int32_t right) {
    return std::uint64_t{static_cast<std::uint32_t>(left)} << 32U |
           static_cast<std::uint32_t>(right);
  }

  [[nodiscard]] std::int32_t token(const std::string& name) const {
    const auto found = vocabulary_.find(name);
    if (found == vocabulary_.end())
      throw std::runtime_error("the tokenizer's vocabulary lacks \"" +
                               printable(name.substr(0, 80)) +
                               "\"; its files must come from one model");
    return found->second;
  }

  /// Applies the lowest rank first, leftmost first. A queue keeps a very long word from taking
  /// quadratic time.
  [[nodiscard]] std::vector<std::int32_t> merge(std::string_view word) const {
    constexpr std::int32_t kGone = -1;
    struct Part {
      std::int32_t token;
      std::size_t before, after;  ///< Past the end where there is none.
    };
    std::vector<Part> parts;
    for (const char byte : word) {
      parts.push_back({.token = byte_tokens_.at(static_cast<unsigned char>(byte)),
                       .before = parts.size() - 1,
                       .after = parts.size() + 1});
    }
    const auto rule_at = [&](std::size_t i) -> const Rule* {
      if (i >= parts.size() || parts[i].after >= parts.size()) return nullptr;
      const auto found = rules_.find(key(parts[i].token, parts[parts[i].after].token));
      return found != rules_.end() ? &found->second : nullptr;
    };
    using Candidate = std::pair<std::size_t, std::size_t>;  // rank and place
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
    const auto offer = [&](std::size_t i) {
      if (const Rule* rule = rule_at(i)) queue.emplace(rule->rank, i);
    };
    for (std::size_t i = 0; i < parts.size(); ++i) offer(i);
    while (!queue.empty()) {
      const auto [rank, i] = queue.top();
      queue.pop();
      const Rule* rule = rule_at(i);
      if (rule == nullptr || rule->rank != rank) continue;  // a neighbour was merged since
      Part& right = parts[parts[i].after];
      right.token = kGone;
      parts[i].token = rule->token;
      parts[i].after = right.after;
      if (right.after < parts.size()) parts[right.after].before = i;
      offer(parts[i].before);
      offer(i);
    }
    std::vector<std::int32_t> tokens;
    for (std::size_t i = 0; i < parts.size(); i = parts[i].after) tokens.push_back(parts[i].token);
    return tokens;
  }

  Vocabulary vocabulary_;
  Merges merges_;
  std::array<std::int32_t, 0x100> byte_tokens_{};
  std::unordered_map<std::uint64_t, Rule> rules_;
};

std::pair<std::string, std::string> halves(const std::string& line) {
  std::istringstream words(line);
  std::pair<std::string, std::string> pair;
  if (std::string more; !(words >> pair.first >> pair.second) || words >> more) {
    throw std::runtime_error("the tokenizer's merge \"" + printable(line.substr(0, 80)) +
                             "\" is not two tokens");
  }
  return pair;
}

std::unique_ptr<Tokenizer> from_one_file(const Json& json) {
  Vocabulary vocabulary = json.at("model").at("vocab");
  for (const Json& added : json.value("added_tokens", Json::array())) {
    if (added.at("content") != kEndOfText)
      throw std::runtime_error(
          "the tokenizer has added tokens, which this example does not support");
    vocabulary[added.at("content")] = added.at("id");
  }
  Merges merges;
  for (const Json& merge : json.at("model").at("merges")) {
    merges.push_back(merge.is_string() ? halves(merge) : merge.get<Merges::value_type>());
  }
  return std::make_unique<Bpe>(std::move(vocabulary), std::move(merges));
}

}  // namespace

std::unique_ptr<Tokenizer> load_bpe(const fs::path& folder) {
  if (!fs::exists(folder / "vocab.json") && fs::exists(folder / "tokenizer.json")) {
    return read_json(folder / "tokenizer.json", from_one_file);
  }
  Vocabulary vocabulary =
      read_json(folder / "vocab.json", [](const Json& json) { return json.get<Vocabulary>(); });
  std::istringstream lines(read_text(folder / "merges.txt"));
  Merges merges;
  for (std::string line; std::getline(lines, line);) {
    if (line.find_first_not_of(" \t") != std::string::npos && !line.starts_with("#version"))
      merges.push_back(halves(line));
  }
  return std::make_unique<Bpe>(std::move(vocabulary), std::move(merges));
}

}  // namespace gpt
