#pragma once

#include <cstdint>
#include <functional>

namespace ampengine::lm {

/// Hears, many times a second, how many bytes of a download or of the data have been read.
using OnProgress = std::function<void(std::uint64_t done, std::uint64_t total)>;

}  // namespace ampengine::lm
