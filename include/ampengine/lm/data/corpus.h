// Files of text, samples or token ids, as tokens. docs/data.md has the formats.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "ampengine/lm/base/progress.h"
#include "ampengine/lm/chat/chat_format.h"

namespace ampengine::lm {

/// The names of a table's columns, or of a record's keys, where they are not the usual ones. Set
/// the first two, or one of the others.
struct Columns {
  std::string prompt = {};
  std::string completion = {};
  std::string text = {};
  std::string messages = {};
};

/// Thrown for a record whose meaning is unclear. `Columns` would settle it.
struct UnknownColumns : std::runtime_error {
  using runtime_error::runtime_error;
};

struct DataOptions {
  std::int64_t context = 256;  ///< Tokens in a training sequence.
  /// Unset: a tenth of the data is kept back for validation.
  std::optional<std::filesystem::path> validation = std::nullopt;
  Columns columns = {};
  /// Whether the whole model trains, and not only adapters. It can then learn a new stop token.
  bool trains_whole_model = false;
  /// The model's, where token files may have ids that its tokenizer lacks.
  std::int64_t vocabulary = 0;
  /// A new tokenizer gets a token for each byte, not each character, and binary files are text too.
  bool by_bytes = false;
  bool as_text = false;  ///< Every file is running text, whatever it holds.
  /// Gives samples the tokens that they have in the example's run folders without a date.
  bool as_undated_run = false;
  OnProgress on_progress = nullptr;
};

/// Tokens in a file that is mapped into memory. Each takes `width` bytes.
struct TokenSpan {
  [[nodiscard]] std::int32_t operator[](std::size_t i) const {
    std::int32_t token = 0;
    for (std::size_t byte = 0; byte < width; ++byte)
      token |= bytes.get()[(first + i) * width + byte] << 8 * byte;
    return token;
  }
  [[nodiscard]] TokenSpan part(std::size_t begin, std::size_t end) const {
    return {.bytes = bytes, .width = width, .first = first + begin, .size = end - begin};
  }

  std::shared_ptr<const unsigned char> bytes;
  std::size_t width = 0;
  std::size_t first = 0;
  std::size_t size = 0;
};

/// What batches are drawn from.
struct Sequences {
  /// How many rows of a batch it takes to go through all the tokens once.
  [[nodiscard]] std::int64_t rows() const {
    return static_cast<std::int64_t>(tokens.size) / (packed ? context + 1 : context);
  }

  TokenSpan tokens;
  std::int64_t context = 0;
  bool packed = false;  ///< On: rows of samples, with `context` + 1 tokens each. Off: running text.
};

struct Corpus {
  Sequences training = {};
  /// With too few samples to keep one back, it is the same as `training`.
  Sequences validation = {};
  /// The format to generate and to save with. The data may have added ChatML or a stop token.
  TextFormat text = {};

  std::size_t size = 0;  ///< In tokens, without padding.
  std::size_t samples = 0;
  std::size_t counted = 0;      ///< The samples' tokens that count in the loss.
  std::size_t cut_samples = 0;  ///< Samples longer than the context, which go on in further rows.
  bool has_chats = false;
  Tokens prompt = {};  ///< The start of a sample or of the text, to try the model on.
  /// Changes with the data. That of a running text starts with `kTextIdentity`.
  std::string identity = {};
};

inline constexpr const char* kTextIdentity = "a text of";

/// Each of `data` is a file, a pipe or a folder. If `text` has no tokenizer, one is made of the
/// data's characters, for a new model. Throws unless the data fills a sequence.
Corpus read_corpus(const std::vector<std::filesystem::path>& data, TextFormat text,
                   const DataOptions& options = {});

}  // namespace ampengine::lm
