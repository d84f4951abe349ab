#pragma once

#include <string>
#include <vector>

#include "ampengine/lm/chat/chat_format.h"
#include "ampengine/lm/model/model.h"

namespace ampengine::lm {

struct GenerateOptions {
  std::int64_t max_tokens = 200;
  double temperature = 0;  ///< At 0 it takes the likeliest token each time.
  torch::Dtype dtype = torch::kBFloat16;
  std::string stop_text = {};  ///< Unless it is empty, generation also ends before this.
};

/// The text that follows `prompt`, up to one of the format's stop tokens.
std::string generate(const Model& net, const TextFormat& text, const Tokens& prompt,
                     const GenerateOptions& options = {});

/// The assistant's next message. The model must have a chat format.
std::string answer(const Model& net, const TextFormat& text, const std::vector<Message>& messages,
                   GenerateOptions options = {});

}  // namespace ampengine::lm
