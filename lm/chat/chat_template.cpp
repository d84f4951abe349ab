#include "chat/chat_template.h"

#include "base/text.h"

namespace ampengine::lm {
namespace {

constexpr std::string_view kThink = "<think>";
constexpr std::string_view kThought = "</think>";

/// An answer as a model writes it after a prompt that ends in "<think>". Empty if the message has
/// no reasoning, or calls a tool.
std::string with_reasoning(const Value& message) {
  if (message["content"].text() == nullptr || message["tool_calls"].is_defined()) return "";
  std::string_view content = trimmed(*message["content"].text());
  if (content.starts_with(kThink)) content = trimmed(content.substr(kThink.size()));
  if (content.find(kThought) != std::string_view::npos) return std::string(content);
  const std::string* reasoning = message["reasoning_content"].text();
  if (reasoning == nullptr || trimmed(*reasoning).empty()) return "";
  return std::string(trimmed(*reasoning))
      .append("\n")
      .append(kThought)
      .append("\n\n")
      .append(content);
}

}  // namespace

// One question and answer show the header and the end mark.
ChatTemplate::ChatTemplate(const std::string& source, const ChatFormat& format, bool with_tools)
    : render_(jinja::compile(source)) {
  const std::string answer = "the last answer";
  Conversation probe{.messages = {Value::Dict{{"role", "user"}, {"content", "?"}}}};
  if (with_tools) probe.variables = {{"tools", Value::List()}};
  try {
    const std::string prompt = render(format, probe, /*for_answer=*/true).text;
    probe.messages.emplace_back(Value::Dict{{"role", "assistant"}, {"content", answer}});
    jinja::Output whole = render(format, probe, /*for_answer=*/false);
    const auto [begin, end] = whole.written_for[probe.messages.back().dict()];
    knows_header_ = end > begin && common_start(prompt, whole.text) >= begin;
    if (knows_header_) header_ = prompt.substr(begin);
    const std::string_view message =
        std::string_view(whole.text).substr(0, end > 0 ? end : SIZE_MAX);
    writes_answers_ =
        whole.text.find(answer.substr(1)) != std::string::npos;  // it may be capitalized
    if (const std::size_t start = message.rfind(answer); start != std::string::npos)
      end_mark_ = trimmed(message.substr(start + answer.size()));
  } catch (const std::runtime_error&) {
    needs_more_ = true;  // such as a system message, which the real conversations may have
  }
}

jinja::Output ChatTemplate::render(const ChatFormat& format, const Conversation& conversation,
                                   bool for_answer) const {
  Value::Dict variables = {{"messages", conversation.messages},
                           {"add_generation_prompt", for_answer},
                           {"tools", nullptr},
                           {"documents", nullptr}};
  for (const auto& [name, text] : format.special_tokens) set_item(variables, name, text);
  for (const auto& [name, value] : conversation.variables) set_item(variables, name, value);
  return render_(variables, format.date);
}

jinja::Output ChatTemplate::render_start(const ChatFormat& format, Conversation conversation,
                                         std::size_t count, bool for_answer) const {
  conversation.messages.resize(count);
  return render(format, conversation, for_answer);
}

jinja::Output ChatTemplate::render_for_training(const ChatFormat& format,
                                                const Conversation& conversation) const {
  jinja::Output whole = render(format, conversation, /*for_answer=*/false);
  const std::size_t index = conversation.answers.back();
  const Value& message = conversation.messages[index];
  if (!knows_header_ || find_answer(whole, message).is_empty()) return whole;
  const jinja::Span old = whole.written_for.at(message.dict());
  std::string answer = whole.text.substr(old.begin, old.end - old.begin);

  const std::string reasoned = with_reasoning(message);
  const bool lost_reasoning = trimmed(header_).ends_with(kThink) && !reasoned.empty() &&
                              answer.find(kThought) == std::string::npos;
  if (lost_reasoning)
    answer = header_ + reasoned + end_mark_ + answer.substr(without_trailing_space(answer).size());

  jinja::Output result = render_start(format, conversation, index, /*for_answer=*/true);
  const std::size_t begin = result.text.size() - header_.size();
  const bool lost_context = result.text.ends_with(header_) && begin > old.begin &&
                            common_start(result.text, whole.text) < old.begin;
  if (!lost_context && !lost_reasoning) return whole;
  if (!lost_context) result = whole;
  result.text.resize(lost_context ? begin : old.begin);
  const jinja::Span moved{.begin = result.text.size(), .end = result.text.size() + answer.size()};
  result.text += answer + whole.text.substr(old.end);
  for (const auto& [dict, span] : whole.written_for) {
    if (span.begin >= old.end)
      result.written_for[dict] = {.begin = span.begin - old.end + moved.end,
                                  .end = span.end - old.end + moved.end};
  }
  result.written_for[message.dict()] = moved;
  return result;
}

jinja::Span ChatTemplate::find_answer(const jinja::Output& output, const Value& message) const {
  const auto found = output.written_for.find(message.dict());
  if (needs_more_ || found == output.written_for.end()) return {};
  const auto [begin, end] = found->second;
  const std::string_view text =
      without_trailing_space(std::string_view(output.text).substr(begin, end - begin));
  return {.begin = begin + common_start(text, header_), .end = begin + text.size()};
}

jinja::Span ChatTemplate::find_answer_by_prefix(const ChatFormat& format,
                                                const Conversation& conversation,
                                                const std::string& text, std::size_t index) const {
  const std::string before = render_start(format, conversation, index, /*for_answer=*/true).text;
  const std::size_t begin = common_start(text, before);
  // As in `find_answer`, the text may lack the end of the header.
  if (begin + (before.ends_with(header_) ? header_.size() : 0) < before.size()) {
    throw std::runtime_error(
        "the model's chat template does not write an answer after what it writes to ask for one");
  }
  const std::size_t end =
      common_start(text, render_start(format, conversation, index + 1, /*for_answer=*/false).text);
  const std::size_t last = without_trailing_space(std::string_view(text).substr(0, end)).size();
  return {.begin = begin, .end = std::max(last, begin)};
}

}  // namespace ampengine::lm
