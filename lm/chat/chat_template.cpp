#include "chat/chat_template.h"

#include "base/text.h"

namespace ampengine::lm {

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
    if (end > begin && common_start(prompt, whole.text) >= begin) header_ = prompt.substr(begin);
    const std::string_view message =
        std::string_view(whole.text).substr(0, end > 0 ? end : SIZE_MAX);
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
  const auto first = [&](std::size_t count, bool for_answer) {
    Conversation start = conversation;
    start.messages.resize(count);
    return render(format, start, for_answer).text;
  };
  const std::string before = first(index, /*for_answer=*/true);
  if (!text.starts_with(before)) {
    throw std::runtime_error(
        "the model's chat template does not write an answer after what it writes to ask for one");
  }
  const std::size_t end = common_start(text, first(index + 1, /*for_answer=*/false));
  const std::size_t last = without_trailing_space(std::string_view(text).substr(0, end)).size();
  return {.begin = before.size(), .end = std::max(last, before.size())};
}

}  // namespace ampengine::lm
