#include "ampengine/lm/tokenizer/tokenizer.h"

#include <algorithm>
#include <sstream>

#include "base/file_names.h"
#include "base/json_file.h"
#include "tokenizer/alphabet.h"
#include "tokenizer/bpe_tokenizer.h"

namespace ampengine::lm {
namespace {

constexpr char32_t kSymbolCount = 0x110000;
constexpr std::size_t kLongestCharacter = 4;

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
        throw std::runtime_error(std::string(kSymbolsFile) + " has a symbol out of range");
      token_of_[symbol] = static_cast<std::int32_t>(spellings_.size());
      spellings_.push_back(by_bytes ? std::string(1, static_cast<char>(symbol))
                                    : encode_utf8({symbol}));
    }
  }

  [[nodiscard]] Tokens encode(std::string_view text) const override {
    const std::u32string symbols = by_bytes_ ? byte_symbols(text) : decode_utf8(text);
    if (!by_bytes_ && !text.empty())
      throw std::runtime_error("the model reads characters, and the text is not UTF-8");
    Tokens tokens;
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

  [[nodiscard]] std::size_t last_cut(std::string_view text) const override {
    return by_bytes_ || text.empty() ? text.size() : character_start(text, text.size() - 1);
  }

  void save(const std::filesystem::path& folder) const override {
    write_json(folder / kSymbolsFile,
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

class IdTokenizer final : public Tokenizer {
 public:
  explicit IdTokenizer(std::int64_t size) {
    if (size > kLargestVocabulary)
      throw std::runtime_error(std::string(kSymbolsFile) + " has a size out of range");
    for (std::int64_t id = 0; id < size; ++id) spellings_.push_back(std::to_string(id) + ' ');
  }

  [[nodiscard]] Tokens encode(std::string_view text) const override {
    std::istringstream numbers{std::string(without_trailing_space(text))};
    Tokens tokens;
    for (std::int32_t id = 0; !text.empty() && !numbers.eof(); tokens.push_back(id)) {
      if (numbers >> id && id >= 0 && id < size()) continue;
      throw std::runtime_error("the model was trained on token ids alone; give it numbers below " +
                               std::to_string(size()) + ", with spaces between them");
    }
    return tokens;
  }

  [[nodiscard]] std::size_t last_cut(std::string_view text) const override {
    return text.find_last_of(" \n") + 1;
  }

  void save(const std::filesystem::path& folder) const override {
    write_json(folder / kSymbolsFile, {{"unit", unit()}, {"size", size()}});
  }

  [[nodiscard]] std::string unit() const override { return "ids"; }
};

}  // namespace

std::string Tokenizer::decode(std::span<const std::int32_t> tokens) const {
  std::string text;
  for (const std::int32_t token : tokens) {
    if (token < size()) text += spellings_.at(static_cast<std::size_t>(token));
  }
  return text;
}

Tokens Tokenizer::encode_start(std::string_view text) const {
  Tokens tokens = encode(text);
  if (std::ranges::mismatch(start_, tokens).in1 != start_.end())
    tokens.insert(tokens.begin(), start_.begin(), start_.end());
  return tokens;
}

Alphabet::Alphabet(bool by_bytes) : by_bytes_(by_bytes), bytes_(0x100), characters_(kSymbolCount) {}

void Alphabet::add(std::string_view text) {
  for (const unsigned char byte : text) bytes_[byte] = true;
  if (by_bytes_) return;
  std::string_view rest = pending_.append(text);
  for (const char32_t symbol : decode_utf8(rest)) {
    by_bytes_ = by_bytes_ || symbol >= kSymbolCount;
    if (!by_bytes_) characters_[symbol] = true;
  }
  by_bytes_ = by_bytes_ || rest.size() >= kLongestCharacter;
  pending_.erase(0, pending_.size() - rest.size());
}

std::unique_ptr<Tokenizer> Alphabet::tokenizer() const {
  const bool by_bytes = by_bytes_ || !pending_.empty();
  const std::vector<bool>& seen = by_bytes ? bytes_ : characters_;
  std::u32string distinct;
  for (char32_t symbol = 0; symbol < seen.size(); ++symbol) {
    if (seen[symbol]) distinct += symbol;
  }
  return std::make_unique<SymbolTokenizer>(distinct, by_bytes);
}

std::unique_ptr<Tokenizer> id_tokenizer(std::int64_t size) {
  return std::make_unique<IdTokenizer>(size);
}

std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder,
                                          const std::filesystem::path& model_folder) {
  if (!std::filesystem::exists(folder / kSymbolsFile))
    return bpe_tokenizer(
        read_tokenizer_files(folder, model_folder.empty() ? folder : model_folder));
  return read_json(folder / kSymbolsFile, [](const Json& json) -> std::unique_ptr<Tokenizer> {
    if (json.at("unit") == "ids") return id_tokenizer(json.at("size"));
    const auto symbols = json.at("symbols").get<std::vector<std::uint32_t>>();
    return std::make_unique<SymbolTokenizer>(std::u32string(symbols.begin(), symbols.end()),
                                             json.at("unit") == "bytes");
  });
}

}  // namespace ampengine::lm
