#pragma once

#include <string>
#include <string_view>

namespace ampengine::test {

/// Reads a whole safetensors file, as from a disk or from a pipe. Returns its error, or "".
std::string reader_error(std::string_view bytes, bool knows_size);

}  // namespace ampengine::test
