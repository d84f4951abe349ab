// The part of Jinja that chat templates use, with the white-space settings of transformers.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "run/json_file.h"

namespace gpt::jinja {

/// Renders with the variables in a JSON object. It throws `std::runtime_error` where the template
/// raises an error, or reaches a filter, test or function that is not implemented.
using Template = std::function<std::string(Json variables)>;

/// It knows `if`, `for` and `set`, and throws for other tags.
Template compile(std::string_view source);

}  // namespace gpt::jinja
