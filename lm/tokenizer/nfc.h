#pragma once

#include <string>
#include <string_view>

namespace ampengine::lm {

/// UTF-8 text in Unicode's normal form C. Throws for other text.
std::string to_nfc(std::string_view text);

}  // namespace ampengine::lm
