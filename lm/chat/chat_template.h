// Renders a conversation, and finds the answers in its text.
#pragma once

#include <algorithm>

#include "ampengine/lm/chat/chat_format.h"
#include "chat/jinja.h"

namespace ampengine::lm {

struct Conversation {
  [[nodiscard]] bool has_tools() const {
    return !variables.empty() && variables[0].first == "tools";
  }

  Value::List messages = {};
  std::vector<std::size_t> answers = {};  ///< The messages that count in the loss.
  Value::Dict variables = {};             ///< More for the template. Any "tools" come first.
};

class ChatTemplate {
 public:
  /// `format` gives the special tokens and the date, here and below.
  ChatTemplate(const std::string& source, const ChatFormat& format, bool with_tools);

  [[nodiscard]] jinja::Output render(const ChatFormat& format, const Conversation& conversation,
                                     bool for_answer) const;

  /// The whole conversation, with what the template writes only when it asks for the last answer:
  /// some drop the system message once an answer follows, and some the answer's reasoning.
  [[nodiscard]] jinja::Output render_for_training(const ChatFormat& format,
                                                  const Conversation& conversation) const;

  /// Where an answer lies in the conversation's `output`: from where the model would start to write
  /// it, to the end of its end mark. It is empty if the template writes the message outside any
  /// loop over the messages.
  [[nodiscard]] jinja::Span find_answer(const jinja::Output& output, const Value& message) const;
  /// Finds an answer for any template that writes a conversation's start alike however it goes on.
  /// It renders that start twice, so it takes time by the square of a conversation's length.
  [[nodiscard]] jinja::Span find_answer_by_prefix(const ChatFormat& format,
                                                  const Conversation& conversation,
                                                  const std::string& text, std::size_t index) const;

  /// What the template writes after an answer's own text, such as "<|im_end|>". It may be empty.
  [[nodiscard]] const std::string& end_mark() const { return end_mark_; }
  /// Some templates, made for images, write a content only if it is a list of parts.
  [[nodiscard]] bool writes_answers() const { return writes_answers_; }

 private:
  [[nodiscard]] jinja::Output render_start(const ChatFormat& format, Conversation conversation,
                                           std::size_t count, bool for_answer) const;

  jinja::Template render_;
  bool needs_more_ = false;  ///< It refuses a plain question and answer, so the rest is unknown.
  bool writes_answers_ = true;
  bool knows_header_ = false;
  std::string header_;  ///< The start of an answer's message, as far as a prompt has it.
  std::string end_mark_;
};

inline std::size_t common_start(const auto& a, const auto& b) {
  return static_cast<std::size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

}  // namespace ampengine::lm
