#include "text/bpe.h"

#include <queue>
#include <stdexcept>

#include "text/text.h"

namespace gpt {
namespace {

constexpr std::int32_t kNoToken = -1;

/// The files spell each byte as a visible character: itself, or else the next one from U+0100 on.
std::u32string visible_bytes() {
  std::u32string visible;
  char32_t next = 0x100;
  for (char32_t byte = 0; byte < 0x100; ++byte) {
    visible += (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD) ? byte : next++;
  }
  return visible;
}

std::uint64_t key(std::int32_t left, std::int32_t right) {
  return std::uint64_t{static_cast<std::uint32_t>(left)} << 32U | static_cast<std::uint32_t>(right);
}

}  // namespace

std::string bytes_of_token(std::string_view name) {
  static const std::u32string visible = visible_bytes();
  std::string bytes;
  for (const char32_t symbol : decode_utf8(name)) {
    const std::size_t byte = visible.find(symbol);
    bytes +=
        byte < visible.size() ? std::string(1, static_cast<char>(byte)) : encode_utf8({symbol});
  }
  return bytes;
}

Bpe::Bpe(const BpeModel& model) {
  const auto token = [&](const std::string& name) {
    const auto found = model.vocabulary.find(name);
    if (found != model.vocabulary.end()) return found->second;
    throw std::runtime_error("the tokenizer's vocabulary lacks \"" + excerpt(name) +
                             "\"; its files must come from one model");
  };
  const std::u32string visible = visible_bytes();
  for (std::size_t byte = 0; byte < visible.size(); ++byte) {
    const std::string name = encode_utf8({visible[byte]});
    byte_tokens_.at(byte) = model.vocabulary.contains(name) ? token(name)
                            : model.unknown.empty()         ? kNoToken
                                                            : token(model.unknown);
  }
  for (std::size_t rank = 0; rank < model.merges.size(); ++rank) {
    const auto& [left, right] = model.merges[rank];
    rules_[key(token(left), token(right))] = {.rank = rank, .token = token(left + right)};
  }
  if (!model.ignore_merges) return;
  for (const auto& [name, id] : model.vocabulary) whole_words_[bytes_of_token(name)] = id;
}

void Bpe::append_tokens(std::string_view word, Tokens& tokens) const {
  constexpr std::size_t kMostRemembered = 1 << 16;
  constexpr std::size_t kLongestRemembered = 32;
  const std::string text(word);
  if (const auto whole = whole_words_.find(text); whole != whole_words_.end())
    return tokens.push_back(whole->second);
  if (remembered_.size() >= kMostRemembered) remembered_.clear();
  Tokens fresh;
  Tokens& merged = word.size() <= kLongestRemembered ? remembered_[text] : fresh;
  if (merged.empty()) merged = merge(word);
  tokens.insert(tokens.end(), merged.begin(), merged.end());
}

// Applies the lowest rank first, leftmost first. A queue keeps a very long word from taking
// quadratic time.
Tokens Bpe::merge(std::string_view word) const {
  struct Part {
    std::int32_t token;
    std::size_t before, after;  ///< Past the end where there is none.
  };
  std::vector<Part> parts;
  for (const unsigned char byte : word) {
    if (byte_tokens_.at(byte) == kNoToken) continue;
    parts.push_back(
        {.token = byte_tokens_.at(byte), .before = parts.size() - 1, .after = parts.size() + 1});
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
    right.token = kNoToken;
    parts[i].token = rule->token;
    parts[i].after = right.after;
    if (right.after < parts.size()) parts[right.after].before = i;
    offer(parts[i].before);
    offer(i);
  }
  Tokens tokens;
  for (std::size_t i = 0; i < parts.size(); i = parts[i].after) tokens.push_back(parts[i].token);
  return tokens;
}

}  // namespace gpt
