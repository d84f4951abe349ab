#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace ampengine::lm {

using UseWord = std::function<void(std::string_view)>;
/// Cuts UTF-8 text into words, within which bytes are merged. Throws for other text.
using Splitter = std::function<void(std::string_view text, const UseWord& use)>;

/// Each match of the regular expression is a word, and so is each stretch between two matches.
Splitter splitter_for(const std::string& pattern);

}  // namespace ampengine::lm
