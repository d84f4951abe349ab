#include "data/layouts.h"

#include "base/text.h"
#include "base/value_json.h"
#include "data/messages.h"

namespace ampengine::lm {
namespace {

Value message(const char* role, const std::string& content) {
  return Value::Dict{{"role", role}, {"content", content}};
}

/// A record's values by name, in any letter case.
class Fields {
 public:
  Fields(Value record, bool as_undated_run)
      : record_(std::move(record)), is_undated_(as_undated_run) {}

  /// Undefined if there is none, or it is null.
  [[nodiscard]] Value operator[](std::string_view name) const {
    if (is_undated_) return as_undated(name);
    Value found;
    for (const auto& [key, value] : *record_.dict()) {
      if (!value.is_given() || lower_case(trimmed(key)) != lower_case(name)) continue;
      if (found.is_defined()) throw std::runtime_error("it has \"" + excerpt(name) + "\" twice");
      found = value;
    }
    return found;
  }
  [[nodiscard]] bool has(std::string_view name) const { return (*this)[name].is_defined(); }

  /// A table has numbers for answers such as 42, once it has been through Parquet or pandas.
  [[nodiscard]] std::string text(std::string_view name) const {
    const Value value = (*this)[name];
    if (!value.is_defined()) refuse("\"" + excerpt(name) + "\" is missing");
    return value.integer() != nullptr && name != "text" ? to_json(value) : text_in(value, name);
  }
  [[nodiscard]] std::string text_if_any(std::string_view name) const {
    return has(name) ? text(name) : "";
  }

  [[noreturn]] void refuse(const std::string& why) const {
    constexpr std::size_t kLongestList = 300;
    std::string names;
    for (const auto& item : *record_.dict()) {
      if (names.size() < kLongestList)
        names.append(names.empty() ? "\"" : ", \"").append(excerpt(item.first)) += '"';
    }
    throw UnknownColumns(why + "; it has " + (names.empty() ? "no name" : names));
  }

 private:
  /// Those runs knew only these names, and of a message only what `as_in_undated_run` keeps.
  [[nodiscard]] Value as_undated(std::string_view name) const {
    const bool is_known = name == "messages" || name == "prompt" || name == "completion" ||
                          name == "text" || name == "system";
    const Value& value = record_[name];
    if (!is_known || !value.is_given()) return {};
    if (value.list() == nullptr) return value;
    Value::List messages = *value.list();
    std::ranges::transform(messages, messages.begin(), as_in_undated_run);
    return messages;
  }

  Value record_;
  bool is_undated_;
};

/// With what any layout may have beside its messages: a system message, and tools.
Conversation start_of_conversation(const Fields& fields) {
  Conversation conversation;
  if (const std::string system = fields.text_if_any("system"); !system.empty())
    conversation.messages.push_back(message("system", system));
  const Value tools = fields[fields["tools"].is_true() ? "tools" : "functions"];
  if (const Value given = tools.is_true() ? structure_in(tools, "tools") : tools; given.is_true()) {
    Value::List list = given.list() != nullptr ? *given.list() : Value::List{given};
    for (Value& tool : list) {
      if (!tool["function"].is_defined() && tool["name"].is_defined())
        tool = Value::Dict{{"type", "function"}, {"function", tool}};
    }
    conversation.variables.emplace_back("tools", list);
  }
  if (const Value documents = fields["documents"]; documents.list() != nullptr)
    conversation.variables.emplace_back("documents", documents);
  if (const Value more = fields["chat_template_kwargs"]; more.dict() != nullptr)
    std::ranges::copy(*more.dict(), std::back_inserter(conversation.variables));
  return conversation;
}

void add_turn(const std::string& question, const std::string& answer, Conversation& conversation) {
  add_messages(Value::List{message("user", question), message("assistant", answer)},
               /*may_count=*/true, conversation);
}

Conversation from_messages(const Fields& fields, std::string_view name) {
  if (!fields.has(name)) fields.refuse("\"" + excerpt(name) + "\" is missing");
  Conversation conversation = start_of_conversation(fields);
  add_messages(structure_in(fields[name], name), /*may_count=*/true, conversation);
  return conversation;
}

Record from_pair(const Fields& fields, std::string_view prompt, std::string_view completion) {
  Conversation conversation = start_of_conversation(fields);
  if (fields[prompt].list() != nullptr) {
    if (!fields.has(completion)) fields.refuse("\"" + excerpt(completion) + "\" is missing");
    add_messages(fields[prompt], /*may_count=*/false, conversation);
    add_messages(fields[completion], /*may_count=*/true, conversation);
    return conversation;
  }
  Completion pair{.prompt = fields.text(prompt), .completion = fields.text(completion)};
  if (conversation.messages.empty() && conversation.variables.empty()) return pair;
  add_turn(pair.prompt, pair.completion, conversation);
  return conversation;
}

/// Alpaca's `instruction`, `input` and `output`, and Dolly's `instruction`, `context` and
/// `response`.
Conversation from_instruction(const Fields& fields) {
  if (fields.has("output") && fields.has("response"))
    fields.refuse("two columns could be the answer");
  Conversation conversation = start_of_conversation(fields);
  if (const Value history = fields["history"]; history.is_true()) {
    const Value turns = structure_in(history, "history");
    for (const Value& turn : turns.list() != nullptr ? *turns.list() : Value::List{turns}) {
      if (turn.list() == nullptr || turn.list()->size() != 2)
        throw std::runtime_error(R"("history" must be a list of [question, answer])");
      add_turn(text_in(turn.list()->front(), "history"), text_in(turn.list()->back(), "history"),
               conversation);
    }
  }
  std::string question = fields.text("instruction");
  for (const char* name : {"input", "context"}) {
    if (const std::string more = fields.text_if_any(name); !trimmed(more).empty())
      question.append(question.empty() ? "" : "\n\n") += more;
  }
  add_turn(question, fields.text(fields.has("response") ? "response" : "output"), conversation);
  return conversation;
}

}  // namespace

Record read_record(const Value& record, const DataOptions& options) {
  if (record.dict() == nullptr)
    throw std::runtime_error("it must be an object, but is " + excerpt(to_json(record)));
  const Fields fields(record, options.as_undated_run);
  const Columns& columns = options.columns;
  if (!columns.messages.empty()) return from_messages(fields, columns.messages);
  if (!columns.prompt.empty()) return from_pair(fields, columns.prompt, columns.completion);
  if (!columns.text.empty()) return fields.text(columns.text);

  for (const char* name : {"messages", "conversations", "conversation"}) {
    if (fields.has(name)) return from_messages(fields, name);
  }
  if (fields.has("completion") || fields["prompt"].list() != nullptr)
    return from_pair(fields, "prompt", "completion");
  if (fields.has("instruction") && (fields.has("output") || fields.has("response")))
    return from_instruction(fields);
  if (fields.has("text")) return fields.text("text");
  if (fields.has("prompt")) fields.refuse(R"("completion" is missing)");
  fields.refuse(R"(it must have "text", "messages", "prompt" and "completion", or "instruction" )"
                R"(and "output")");
}

}  // namespace ampengine::lm
