#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>

namespace gpt {

struct Message {
  std::string role;
  std::string content;
};

/// How a model wants a conversation written as text.
class ChatFormat {
 public:
  /// ChatML.
  ChatFormat();
  /// The template in a model's folder, if there is one. It may use the tokenizer's special tokens.
  ChatFormat(const std::filesystem::path& folder,
             std::map<std::string, std::string> special_tokens);

  [[nodiscard]] bool is_the_models() const { return is_the_models_; }
  /// With `for_answer`, the text ends where the assistant's next message starts.
  [[nodiscard]] std::string render(std::span<const Message> messages, bool for_answer) const;
  /// What follows an answer, such as "<|im_end|>". It may be empty.
  [[nodiscard]] std::string end_of_answer() const;
  void save(const std::filesystem::path& folder) const;

 private:
  struct Compiled;

  bool is_the_models_ = false;
  std::string source_;
  std::map<std::string, std::string> special_tokens_;
  /// Made at the first use, so that a template that cannot be read does not bar plain text.
  mutable std::shared_ptr<const Compiled> compiled_;
};

}  // namespace gpt
