#pragma once

#include <functional>
#include <string_view>

namespace gpt {

/// Cuts UTF-8 text into the pieces within which GPT-2 merges bytes. Throws for other text.
void for_each_word(std::string_view text, const std::function<void(std::string_view)>& use);

}  // namespace gpt
