#include "tokenizer/bpe.h"

#include <spdlog/fmt/fmt.h>

#include <charconv>
#include <queue>
#include <stdexcept>
#include <utility>

#include "base/text.h"

namespace ampengine::lm {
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

std::string replace_all(std::string_view text, std::string_view part, std::string_view with) {
  std::string out;
  for (std::size_t at = 0; (at = text.find(part)) != std::string_view::npos;
       text.remove_prefix(at + part.size()))
    out.append(text.substr(0, at)) += with;
  return out += text;
}

std::string BpeModel::bytes_of(std::string_view name) const {
  if (byte_fallback) {
    unsigned char byte = 0;
    const bool is_byte = name.size() == 6 && name.starts_with("<0x") &&
                         std::from_chars(&name[3], &name[5], byte, 16).ptr == &name[5];
    return is_byte ? std::string(1, static_cast<char>(byte)) : replace_all(name, kSpaceMark, " ");
  }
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
    const std::string name =
        model.byte_fallback ? fmt::format("<0x{:02X}>", byte) : encode_utf8({visible[byte]});
    byte_tokens_.at(byte) = model.vocabulary.contains(name) || model.byte_fallback ? token(name)
                            : model.unknown.empty() ? kNoToken
                                                    : token(model.unknown);
  }
  for (std::size_t rank = 0; rank < model.merges.size(); ++rank) {
    const auto& [left, right] = model.merges[rank];
    rules_[key(token(left), token(right))] = {.rank = rank, .token = token(left + right)};
  }
  for (const auto& [name, id] : model.vocabulary) {
    if (model.ignore_merges) whole_words_[model.byte_fallback ? name : model.bytes_of(name)] = id;
    std::string_view rest = name;
    if (model.byte_fallback && !rest.empty() && take_character(rest) == name)
      character_tokens_[name] = id;
  }
}

Tokens Bpe::first_tokens(std::string_view word) const {
  Tokens tokens;
  while (!word.empty()) {
    const std::string_view next =
        character_tokens_.empty() ? std::exchange(word, {}) : take_character(word);
    if (const auto found = character_tokens_.find(std::string(next));
        found != character_tokens_.end()) {
      tokens.push_back(found->second);
      continue;
    }
    for (const unsigned char byte : next) {
      if (byte_tokens_.at(byte) != kNoToken) tokens.push_back(byte_tokens_.at(byte));
    }
  }
  return tokens;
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
  for (const std::int32_t token : first_tokens(word))
    parts.push_back({.token = token, .before = parts.size() - 1, .after = parts.size() + 1});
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

}  // namespace ampengine::lm
