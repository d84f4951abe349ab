#include "data/messages.h"

#include <algorithm>

#include "base/text.h"
#include "base/value_json.h"

namespace ampengine::lm {
namespace {

std::string shown(const Value& value) {
  return value.is_defined() ? excerpt(to_json(value)) : "missing";
}

std::string role_of(const std::string& given) {
  static const std::map<std::string, const char*> roles = {
      {"system", "system"},       {"developer", "system"},
      {"user", "user"},           {"human", "user"},
      {"assistant", "assistant"}, {"gpt", "assistant"},
      {"chatgpt", "assistant"},   {"bot", "assistant"},
      {"model", "assistant"},     {"function_call", "function_call"},
      {"tool", "tool"},           {"function", "tool"},
      {"observation", "tool"},    {"ipython", "tool"}};
  const auto found = roles.find(lower_case(trimmed(given)));
  if (found != roles.end()) return found->second;
  throw std::runtime_error("a role is \"" + excerpt(given) +
                           "\"; it must be system, user, assistant or tool");
}

std::string content_of(const Value& content, const std::string& role) {
  const auto is_text = [](const Value& part) {
    return part["type"].text() != nullptr && *part["type"].text() == "text";
  };
  if (role == "tool" &&
      (content.dict() != nullptr ||
       (content.list() != nullptr && !std::ranges::all_of(*content.list(), is_text))))
    return to_json(content);
  if (content.list() == nullptr) return text_in(content, "content");
  std::string text;
  for (const Value& part : *content.list()) text += text_in(part["text"], "a part's text");
  return text;
}

/// As transformers has one: {"type": "function", "function": {"name": ..., "arguments": {...}}}.
/// OpenAI's files hold the arguments as a text, which a template would quote a second time.
Value tool_call_of(const Value& given) {
  const bool is_nested = given["function"].dict() != nullptr;
  const Value& inner = is_nested ? given["function"] : given;
  text_in(inner["name"], "a tool call's name");
  Value::Dict function = *inner.dict();
  const Value& arguments = inner["arguments"];
  set_item(function, "arguments",
           arguments.is_true() ? structure_in(arguments, "arguments") : Value(Value::Dict()));
  Value::Dict call = is_nested ? *given.dict() : Value::Dict();
  if (!is_nested && given["id"].is_given()) set_item(call, "id", given["id"]);
  set_item(call, "type", "function");
  set_item(call, "function", function);
  return call;
}

Value::List tool_calls_in(const Value& given) {
  if (!given.is_true()) return {};
  const Value calls = structure_in(given, "tool_calls");
  Value::List all = calls.list() != nullptr ? *calls.list() : Value::List{calls};
  for (Value& each : all) each = tool_call_of(each);
  return all;
}

/// A loss has no weights, so a message counts in full or not at all.
bool counts(const Value& weight) {
  if (!weight.is_given()) return true;
  const std::string text = weight.text() != nullptr ? *weight.text() : to_json(weight);
  if (text == "1" || text == "1.0" || text == "true") return true;
  if (text == "0" || text == "0.0" || text == "false") return false;
  throw std::runtime_error("a message's \"weight\" is " + shown(weight) + "; it must be 0 or 1");
}

/// With all its other fields, for the template.
Value message_of(const Value& given) {
  const bool is_sharegpt = !given["role"].is_given() && given["from"].is_given();
  std::string role = role_of(text_in(given[is_sharegpt ? "from" : "role"], "role"));
  Value content = given[is_sharegpt ? "value" : "content"];
  Value::List calls =
      tool_calls_in(given[given["tool_calls"].is_true() ? "tool_calls" : "function_call"]);
  if (role == "function_call") {
    calls = tool_calls_in(std::exchange(content, {}));
    role = "assistant";
  }
  Value::Dict message = {
      {"role", role},
      {"content", !content.is_given() && !calls.empty() ? "" : content_of(content, role)}};
  for (const auto& [key, value] : *given.dict()) {
    const bool is_taken = key == "role" || key == "content" || key == "tool_calls" ||
                          key == "function_call" ||
                          (is_sharegpt && (key == "from" || key == "value"));
    if (!is_taken && value.is_given()) message.emplace_back(key, value);
  }
  if (!calls.empty()) message.emplace_back("tool_calls", calls);
  // Templates read the reasoning under one of two names, and transformers fills in both.
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (!given[name].is_given()) continue;
    set_item(message, "reasoning_content", given[name]);
    if (!given["thinking"].is_given()) message.emplace_back("thinking", given[name]);
    break;
  }
  return message;
}

}  // namespace

const std::string& text_in(const Value& value, std::string_view name) {
  if (value.text() != nullptr) return *value.text();
  throw std::runtime_error("\"" + excerpt(name) + "\" is " + shown(value) +
                           "; it must be a string");
}

Value structure_in(const Value& value, std::string_view name) {
  try {
    return value.text() != nullptr ? parse_value(*value.text()) : value;
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("\"" + excerpt(name) +
                             "\" is a text that is not JSON: " + error.what());
  }
}

void add_messages(const Value& list, bool may_count, Conversation& conversation) {
  if (list.list() == nullptr)
    throw std::runtime_error("messages must be a list, not " + shown(list));
  for (const Value& given : *list.list()) {
    const Value message = message_of(given);
    if (*message["role"].text() == "assistant" && counts(message["weight"]) && may_count)
      conversation.answers.push_back(conversation.messages.size());
    conversation.messages.push_back(message);
  }
}

Value as_in_undated_run(const Value& message) {
  Value::Dict plain = {{"role", message["role"]}, {"content", message["content"]}};
  const Value& weight = message["weight"];
  if ((weight.integer() != nullptr || weight.real() != nullptr) && !weight.is_true())
    plain.emplace_back("weight", weight);
  return plain;
}

}  // namespace ampengine::lm
