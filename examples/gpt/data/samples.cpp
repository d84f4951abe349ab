#include "data/samples.h"

#include <algorithm>

#include "data/token_file.h"
#include "run/json_file.h"

namespace gpt {
namespace {

std::string string_in(const Json& object, const char* key) {
  const Json& value = field(object, key);
  if (value.is_string()) return value;
  throw std::runtime_error("\"" + std::string(key) + "\" is " +
                           (object.contains(key) ? excerpt(value.dump()) : "missing") +
                           "; it must be a string");
}

/// What is dropped would be trained on as if it had never been there.
void refuse_tools(const Json& object) {
  for (const char* key : {"tools", "functions", "tool_calls", "function_call"}) {
    if (!field(object, key).empty())
      throw std::runtime_error("it has \"" + std::string(key) + "\", and tool calls are not read");
  }
}

struct Conversation {
  void add(const Json& list, bool may_count) {
    if (!list.is_array())
      throw std::runtime_error("messages must be a list, not " + excerpt(list.dump()));
    for (const Json& message : list) {
      refuse_tools(message);
      const std::string role = string_in(message, "role");
      if (role != "system" && role != "user" && role != "assistant") {
        throw std::runtime_error("a role is \"" + excerpt(role) +
                                 "\"; it must be system, user or assistant");
      }
      std::string content;
      if (const Json& parts = field(message, "content"); parts.is_array()) {
        for (const Json& part : parts) content += string_in(part, "text");
      } else {
        content = string_in(message, "content");
      }
      if (role == "assistant" && may_count && field(message, "weight") != 0)
        answers.push_back(messages.size());
      messages.push_back({.role = role, .content = content});
    }
  }

  std::vector<Message> messages;
  std::vector<std::size_t> answers;  ///< The messages that count.
};

std::size_t common_start(const auto& a, const auto& b) {
  return static_cast<std::size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

// An answer starts where the format would have the model start it, and ends with its end mark.
Sample rendered(const Conversation& conversation, const ChatFormat& chat) {
  const std::span<const Message> messages = conversation.messages;
  if (conversation.answers.empty())
    throw std::runtime_error("it has no message of the assistant to learn from");
  if (conversation.answers.front() == 0)
    throw std::runtime_error(
        "the assistant speaks first; put a user's or a system message before it");
  Sample sample{
      .text = chat.render(messages, /*for_answer=*/false), .counted = {}, .is_chat = true};
  for (const std::size_t i : conversation.answers) {
    const std::string before = chat.render(messages.first(i), /*for_answer=*/true);
    if (!sample.text.starts_with(before)) {
      throw std::runtime_error(
          "the model's chat template does not write an answer after what it writes to ask for one");
    }
    const std::size_t end =
        i + 1 == messages.size()
            ? sample.text.size()
            : common_start(sample.text, chat.render(messages.first(i + 1), /*for_answer=*/false));
    sample.counted.push_back(
        {.begin = before.size(),
         .end = without_trailing_space(std::string_view(sample.text).substr(0, end)).size()});
  }
  return sample;
}

Sample sample_of(const Json& line, const ChatFormat& chat) {
  const auto has = [&](const char* key) { return !field(line, key).is_null(); };
  refuse_tools(line);
  Conversation conversation;
  if (has("system") && !string_in(line, "system").empty())
    conversation.messages.push_back({.role = "system", .content = string_in(line, "system")});
  if (has("messages")) {
    conversation.add(line.at("messages"), /*may_count=*/true);
  } else if (field(line, "prompt").is_array()) {
    conversation.add(line.at("prompt"), /*may_count=*/false);
    conversation.add(field(line, "completion"), /*may_count=*/true);
  } else if (has("completion") || (has("prompt") && !has("text"))) {
    const std::string prompt = string_in(line, "prompt");
    const std::string completion = string_in(line, "completion");
    if (!chat.is_the_models() && conversation.messages.empty()) {
      return {.text = prompt + completion,
              .counted = {{.begin = prompt.size(), .end = prompt.size() + completion.size()}}};
    }
    conversation.messages.insert(conversation.messages.end(),
                                 {{"user", prompt}, {"assistant", completion}});
    conversation.answers = {conversation.messages.size() - 1};
  } else if (line.contains("text")) {
    const std::string text = string_in(line, "text");
    return {.text = text, .counted = {{.begin = 0, .end = text.size()}}};
  } else {
    throw std::runtime_error(
        R"(it must be an object with "text", "messages", or "prompt" and "completion", but is )" +
        excerpt(line.dump()));
  }
  return rendered(conversation, chat);
}

}  // namespace

Sample read_sample(std::string_view line, const ChatFormat& chat) {
  try {
    return sample_of(parse_json(line), chat);
  } catch (const Json::exception& error) {
    std::string cause = cause_of(error);
    // The parser counts its own lines, of which it has seen one.
    if (const std::size_t column = cause.find("column");
        cause.starts_with("parse error at line") && column != std::string::npos)
      cause.erase(0, column);
    throw std::runtime_error("it is not one whole JSON object in UTF-8: " + cause);
  }
}

Tokens encode_sample(const Sample& sample, const Tokenizer& tokenizer) {
  const Tokens plain = tokenizer.encode(sample.text);
  // A token that lies across a part's edge goes with what follows the edge.
  const auto tokens_before = [&](std::size_t place) {
    if (place == sample.text.size()) return plain.size();
    const Tokens before = tokenizer.encode(std::string_view(sample.text).substr(0, place));
    // The last words may be cut otherwise when nothing follows, so there the bytes are counted.
    std::size_t count = common_start(plain, before);
    for (std::size_t left = tokenizer.decode(std::span(before).subspan(count)).size();
         count < plain.size(); ++count) {
      const std::size_t size = tokenizer.decode(std::span(plain).subspan(count, 1)).size();
      if (size > left) break;
      left -= size;
    }
    return count;
  };
  Tokens tokens = plain;
  for (const Sample::Part& part : sample.counted) {
    const std::size_t end = tokens_before(part.end);
    for (std::size_t i = tokens_before(part.begin); i < end; ++i) tokens[i] |= kCountsInLoss;
  }
  if (sample.is_chat || tokens.empty()) return tokens;
  tokens.insert(tokens.begin(), tokenizer.start().begin(), tokenizer.start().end());
  if (const auto end = tokenizer.end(); end && plain.back() != *end)
    tokens.push_back(*end | kCountsInLoss);
  return tokens;
}

}  // namespace gpt
