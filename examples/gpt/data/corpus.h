#pragma once

#include <memory>
#include <string>

#include "chat/chat_format.h"
#include "data/data_files.h"
#include "data/token_file.h"
#include "text/tokenizer.h"

namespace gpt {

/// How the `identity` of a running text starts.
inline constexpr const char* kTextIdentity = "a text of";

/// The data as tokens. A tenth is kept for validation.
struct Corpus {
  TokenSpan training;
  TokenSpan validation;
  /// If so, both are a `Packer`'s rows, and else running text.
  bool packed = false;
  bool has_chats = false;
  std::size_t size = 0;  ///< In tokens, without padding.
  Tokens prompt = {};    ///< For the sample after training.
  std::string identity = {};
  std::string remarks = {};  ///< For the user, as whole lines.
};

/// For a model that is trained from scratch.
std::unique_ptr<Tokenizer> tokenizer_for(const DataFiles& files, const ChatFormat& chat,
                                         bool by_bytes);

/// Throws unless the data fills a sequence of `context` tokens. Token files may have any id below
/// the model's `vocabulary`.
Corpus read_corpus(const DataFiles& files, const Tokenizer& tokenizer, const ChatFormat& chat,
                   std::int64_t context, std::int64_t vocabulary);

}  // namespace gpt
