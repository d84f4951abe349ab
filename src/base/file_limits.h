// The most that the header of a safetensors file may hold.
#pragma once

#include <cstddef>

namespace ampengine::io {

inline constexpr std::size_t kMaxHeaderBytes = 100'000'000;  ///< As in Python's `safetensors`.
/// For tensors, and again for metadata entries. A checkpoint reaches the limit above first.
inline constexpr std::size_t kMaxEntries = 1'000'000;
inline constexpr std::size_t kMaxDimensions = 32;
inline constexpr int kMaxNesting = 127;  ///< As in Python's.

}  // namespace ampengine::io
