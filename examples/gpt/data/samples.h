// A line of JSON Lines as text, and then as tokens.
#pragma once

#include <string>
#include <vector>

#include "chat/chat_format.h"
#include "text/tokenizer.h"

namespace gpt {

struct Sample {
  struct Part {
    std::size_t begin, end;
  };

  std::string text;
  std::vector<Part> counted;  ///< The bytes whose tokens count in the loss.
  /// If so, the chat format has put in all the special tokens.
  bool is_chat = false;
};

/// From `messages`, or `prompt` and `completion`, or `text`. Throws for any other line.
Sample read_sample(std::string_view line, const ChatFormat& chat);

/// With the flag `kCountsInLoss`.
Tokens encode_sample(const Sample& sample, const Tokenizer& tokenizer);

}  // namespace gpt
