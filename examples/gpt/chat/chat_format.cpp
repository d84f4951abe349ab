#include "chat/chat_format.h"

#include <array>

#include "chat/jinja.h"
#include "model/file_names.h"

namespace gpt {
namespace {

constexpr const char* kChatMl =
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% endif %}\n";

/// Empty if there is none.
std::string template_in(const std::filesystem::path& folder) {
  if (exists(folder / kChatTemplateFile)) return read_text(folder / kChatTemplateFile);
  const Json config = read_json_if_present(folder / kTokenizerConfigFile);
  const Json& given = field(config, "chat_template");
  if (given.is_null() || given.is_string()) return given.is_null() ? "" : given;
  for (const Json& named : given) {
    if (field(named, "name") == "default" && field(named, "template").is_string())
      return named.at("template");
  }
  refuse_setting(folder / kTokenizerConfigFile, config, "chat_template", "one, or a default one");
}

}  // namespace

struct ChatFormat::Compiled {
  jinja::Template render;
};

ChatFormat::ChatFormat() : source_(kChatMl) {}

ChatFormat::ChatFormat(const std::filesystem::path& folder,
                       std::map<std::string, std::string> special_tokens)
    : source_(template_in(folder)), special_tokens_(std::move(special_tokens)) {
  is_the_models_ = !source_.empty();
  if (!is_the_models_) source_ = kChatMl;
}

std::string ChatFormat::render(std::span<const Message> messages, bool for_answer) const {
  if (!compiled_) compiled_ = std::make_shared<Compiled>(Compiled{jinja::compile(source_)});
  Json variables = special_tokens_;
  variables.update(
      {{"add_generation_prompt", for_answer}, {"tools", nullptr}, {"documents", nullptr}});
  for (const Message& message : messages)
    variables["messages"].push_back({{"role", message.role}, {"content", message.content}});
  return compiled_->render(std::move(variables));
}

std::string ChatFormat::end_of_answer() const {
  const std::string answer = "the last answer";
  const std::string text =
      render(std::array<Message, 2>{{{"user", "?"}, {"assistant", answer}}}, /*for_answer=*/false);
  const std::size_t start = text.rfind(answer);
  if (start == std::string::npos) return "";
  const std::string_view rest =
      without_leading_space(std::string_view(text).substr(start + answer.size()));
  return std::string(rest.substr(0, rest.find('\n')));
}

void ChatFormat::save(const std::filesystem::path& folder) const {
  write_bytes(folder / kChatTemplateFile, source_);
}

}  // namespace gpt
