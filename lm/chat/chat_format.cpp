#include "ampengine/lm/chat/chat_format.h"

#include <ctime>

#include "base/file_names.h"
#include "base/json_file.h"
#include "chat/chat_template.h"

namespace ampengine::lm {
namespace {

constexpr const char* kChatMl = R"({%- if tools %}
  {{- '<|im_start|>system\n<tools>\n' }}
  {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
  {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
  {%- for call in message.tool_calls or [] %}
    {%- set function = call.function or call %}
    {{- '<tool_call>' + {'name': function.name, 'arguments': function.arguments} | tojson }}
    {{- '</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
)";

/// The default one, and then any for tools. Empty if the model has none.
std::vector<std::string> templates_in(const std::filesystem::path& folder) {
  if (exists(folder / kChatTemplateFile) && exists(folder / kToolTemplateFile))
    return {read_text(folder / kChatTemplateFile), read_text(folder / kToolTemplateFile)};
  if (exists(folder / kChatTemplateFile)) return {read_text(folder / kChatTemplateFile)};
  const Json config = read_json_if_present(folder / kTokenizerConfigFile);
  const Json& given = field(config, "chat_template");
  if (given.is_null() || (given.is_string() && given.get<std::string>().empty())) return {};
  if (given.is_string()) return {given.get<std::string>()};
  std::vector<std::string> sources;
  for (const char* name : {"default", "tool_use"}) {
    for (const Json& named : given) {
      if (field(named, "name") == name && field(named, "template").is_string())
        sources.push_back(named.at("template"));
    }
    if (sources.empty())
      refuse_setting(folder / kTokenizerConfigFile, config, "chat_template", "a default one");
  }
  return sources;
}

/// Programs that know only one end-of-text token take it from the tokenizer's settings.
void set_end_token(const std::filesystem::path& folder, const std::string& text) {
  for (const std::string_view name : {kTokenizerConfigFile, kSpecialTokensFile}) {
    if (name == kSpecialTokensFile && !exists(folder / name)) continue;
    Json settings = read_json_if_present(folder / name);
    settings["eos_token"] = text;
    write_json(folder / name, settings);
  }
}

}  // namespace

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm day{};
  std::array<char, 16> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%F", localtime_r(&now, &day))};
}

std::optional<ChatFormat> ChatFormat::of_model(const std::filesystem::path& folder,
                                               const Tokenizer& tokenizer) {
  ChatFormat format(templates_in(folder));
  format.special_tokens = tokenizer.special();
  return format.sources_.empty() ? std::nullopt : std::optional(format);
}

ChatFormat ChatFormat::chatml(const Tokenizer* tokenizer) {
  const std::string start = tokenizer != nullptr ? tokenizer->decode(tokenizer->start()) : "";
  ChatFormat format({(start.empty() ? "" : "{{ " + Json(start).dump() + " }}\n") + kChatMl});
  format.is_taught_ = true;
  return format;
}

const ChatTemplate& ChatFormat::compiled(bool with_tools) const {
  auto& slot = compiled_.at(with_tools ? 1 : 0);
  if (!slot)
    slot =
        std::make_shared<ChatTemplate>(with_tools ? sources_.back() : source(), *this, with_tools);
  return *slot;
}

std::string ChatFormat::render(const std::vector<Message>& messages, bool for_answer) const {
  Conversation conversation;
  for (const auto& [role, content] : messages)
    conversation.messages.emplace_back(Value::Dict{{"role", role}, {"content", content}});
  return compiled().render(*this, conversation, for_answer).text;
}

std::string ChatFormat::end_of_answer() const {
  const std::string& mark = compiled().end_mark();
  return mark.substr(0, mark.find('\n'));
}

void TextFormat::save(const std::filesystem::path& folder) const {
  tokenizer->save(folder);
  if (!chat) return;
  if (chat->is_taught()) write_bytes(folder / kChatTemplateFile, chat->source());
  // A template that writes `eos_token` would change with it.
  if (stops.empty() || chat->source().find("eos_token") != std::string::npos) return;
  const std::string first = tokenizer->decode({stops.data(), 1});
  if (stops[0] == tokenizer->end() || chat->source().find(first) == std::string::npos) return;
  std::string end;
  try {
    end = chat->end_of_answer();
  } catch (const std::runtime_error&) {
    return;  // the template cannot be read, so the run has learnt no conversation
  }
  if (end.ends_with(first)) set_end_token(folder, first);
}

}  // namespace ampengine::lm
