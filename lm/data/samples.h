// A record as text, and then as tokens.
#pragma once

#include "data/layouts.h"

namespace ampengine::lm {

struct Sample {
  std::string text;
  std::vector<jinja::Span> counted;  ///< The bytes whose tokens count in the loss.
  /// If so, the chat format has put in all the special tokens.
  bool is_chat = false;
};

/// Makes sure that every sample ends in a token that stops the model, in other programs too.
class SampleMaker {
 public:
  /// `text` may lack a tokenizer, and then there is only `write`.
  SampleMaker(TextFormat text, const DataOptions& options);

  Sample write(const Value& record);
  /// With the flag `kCountsInLoss`.
  [[nodiscard]] Tokens encode(const Sample& sample) const;

  /// The format so far. The first conversation may add ChatML, or a stop token.
  [[nodiscard]] const TextFormat& format() const { return text_; }

 private:
  Sample write_chat(const Conversation& conversation);
  [[nodiscard]] Sample rendered(const ChatFormat& chat, const Conversation& conversation) const;
  void stop_at(const std::string& end_mark);
  [[nodiscard]] Sample with_stops(const Sample& sample, std::string_view end_mark) const;

  TextFormat text_;
  const DataOptions* options_;
  std::optional<std::int32_t> end_;      ///< The stop token that ends a text.
  std::vector<std::string> stop_texts_;  ///< Those of the stop tokens that a text can spell.
};

}  // namespace ampengine::lm
