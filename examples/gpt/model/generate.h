#pragma once

#include <optional>
#include <string>

#include "model/model.h"
#include "run/settings.h"
#include "text/tokenizer.h"

namespace gpt {

/// The tokens that follow `prompt`, up to the end-of-text token.
///
/// With `end_of_answer` it is a chat: the likeliest token is taken each time, up to that text.
/// Otherwise the tokens are sampled.
std::string generate(const Model& net, const Tokenizer& tokenizer, const Tokens& prompt,
                     const std::optional<std::string>& end_of_answer, const Settings& settings);

}  // namespace gpt
