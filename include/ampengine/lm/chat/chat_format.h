#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ampengine/lm/tokenizer/tokenizer.h"

namespace ampengine::lm {

class ChatTemplate;

struct Message {
  std::string role;  ///< "system", "user" or "assistant".
  std::string content;
};

/// The local date, as YYYY-MM-DD.
std::string today();

/// How a model wants a conversation written as text.
class ChatFormat {
 public:
  /// The template in a model's folder, if there is one.
  static std::optional<ChatFormat> of_model(const std::filesystem::path& folder,
                                            const Tokenizer& tokenizer);
  /// For a model that has none. It starts as the tokenizer starts a text, and writes tool calls as
  /// Qwen and Hermes do.
  static ChatFormat chatml(const Tokenizer* tokenizer = nullptr);

  /// With `for_answer`, the text ends where the assistant's next message starts.
  [[nodiscard]] std::string render(const std::vector<Message>& messages, bool for_answer) const;
  /// What follows an answer, such as "<|im_end|>". It may be empty.
  [[nodiscard]] std::string end_of_answer() const;

  /// Whether it is `chatml`, and so is not yet among the tokenizer's files.
  [[nodiscard]] bool is_taught() const { return is_taught_; }
  [[nodiscard]] const std::string& source() const { return sources_.front(); }
  /// For the library's own use. Some models have a second template for conversations with tools.
  [[nodiscard]] const ChatTemplate& compiled(bool with_tools = false) const;

  /// The template's variables, such as "eos_token".
  std::map<std::string, std::string> special_tokens;
  /// What the template takes for today. Keep it for a whole run, or its tokens change overnight.
  std::string date = today();

 private:
  explicit ChatFormat(std::vector<std::string> sources) : sources_(std::move(sources)) {}

  bool is_taught_ = false;
  std::vector<std::string> sources_;
  /// Made at the first use, so that a template that cannot be read does not bar plain text.
  mutable std::array<std::shared_ptr<const ChatTemplate>, 2> compiled_;
};

/// All that says how a model's text becomes tokens, and where it ends.
struct TextFormat {
  std::shared_ptr<const Tokenizer> tokenizer;
  std::optional<ChatFormat> chat = std::nullopt;
  Tokens stops = {};  ///< Generation ends at any of these.

  /// Writes the tokenizer's files, and a template that was taught.
  void save(const std::filesystem::path& folder) const;
};

}  // namespace ampengine::lm
