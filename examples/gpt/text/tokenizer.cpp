#include "text/tokenizer.h"

#include <algorithm>

#include "run/json_file.h"

namespace gpt {
namespace {

constexpr const char* kFile = "symbols.json";
constexpr char32_t kSymbolCount = 0x110000;

std::u32string byte_symbols(std::string_view text) {
  std::u32string symbols;
  for (const char byte : text) symbols.push_back(static_cast<unsigned char>(byte));
  return symbols;
}

class SymbolTokenizer final : public Tokenizer {
 public:
  SymbolTokenizer(std::u32string symbols, bool by_bytes)
      : by_bytes_(by_bytes),
        symbols_(std::move(symbols)),
        token_of_(by_bytes ? 0x100 : kSymbolCount, -1) {
    for (const char32_t symbol : symbols_) {
      if (symbol >= token_of_.size())
        throw std::runtime_error(std::string(kFile) + " has a symbol out of range");
      token_of_[symbol] = static_cast<std::int32_t>(spellings_.size());
      spellings_.push_back(by_bytes ? std::string(1, static_cast<char>(symbol))
                                    : encode_utf8({symbol}));
    }
  }

  [[nodiscard]] std::vector<std::int32_t> encode(std::string_view text) const override {
    const std::u32string symbols = by_bytes_ ? byte_symbols(text) : decode_utf8(text);
    if (!by_bytes_ && !text.empty())
      throw std::runtime_error("the model reads characters, and the text is not UTF-8");
    std::vector<std::int32_t> tokens;
    tokens.reserve(symbols.size());
    for (const char32_t symbol : symbols) {
      if (symbol >= token_of_.size() || token_of_[symbol] < 0) {
        throw std::runtime_error("the model has no token for \"" +
                                 printable(encode_utf8({symbol})) +
                                 "\", which its training text lacked");
      }
      tokens.push_back(token_of_[symbol]);
    }
    return tokens;
  }

  void save(const std::filesystem::path& folder) const override {
    write_json(folder / kFile,
               {{"unit", unit()},
                {"symbols", std::vector<std::uint32_t>(symbols_.begin(), symbols_.end())}},
               -1);
  }

  [[nodiscard]] std::string unit() const override { return by_bytes_ ? "bytes" : "characters"; }

 private:
  bool by_bytes_;
  std::u32string symbols_;
  std::vector<std::int32_t> token_of_;
};

}  // namespace

std::string Tokenizer::decode(std::span<const std::int64_t> tokens) const {
  std::string text;
  for (const std::int64_t token : tokens) text += spellings_.at(static_cast<std::size_t>(token));
  return text;
}

std::unique_ptr<Tokenizer> tokenizer_for(std::string_view text, bool by_bytes) {
  std::u32string symbols;
  if (!by_bytes) {
    std::string_view rest = text;
    symbols = decode_utf8(rest);
    by_bytes =
        !rest.empty() || std::ranges::any_of(symbols, [](char32_t c) { return c >= kSymbolCount; });
  }
  if (by_bytes) symbols = byte_symbols(text);
  std::vector<bool> seen(kSymbolCount);
  for (const char32_t symbol : symbols) seen[symbol] = true;
  std::u32string distinct;
  for (char32_t symbol = 0; symbol < kSymbolCount; ++symbol) {
    if (seen[symbol]) distinct += symbol;
  }
  return std::make_unique<SymbolTokenizer>(distinct, by_bytes);
}

std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / kFile)) return load_bpe(folder);
  return read_json(folder / kFile, [](const Json& json) {
    const auto symbols = json.at("symbols").get<std::vector<std::uint32_t>>();
    return std::make_unique<SymbolTokenizer>(std::u32string(symbols.begin(), symbols.end()),
                                             json.at("unit") == "bytes");
  });
}

}  // namespace gpt
