#pragma once

#include <cstdint>

namespace ampengine::detail {

/// XXH3 of `size` bytes.
std::uint64_t checksum(const void* bytes, std::int64_t size, std::int64_t seed);

}  // namespace ampengine::detail
