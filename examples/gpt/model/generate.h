#pragma once

#include <string>
#include <vector>

#include "model/model.h"
#include "run/settings.h"
#include "text/tokenizer.h"

namespace gpt {

/// The tokens and a sampled continuation, as text that is safe to print.
std::string generate(const Gpt& net, const Tokenizer& tokenizer, std::vector<std::int64_t> tokens,
                     const Settings& settings);

}  // namespace gpt
