// Tokens on disk, so that memory does not grow with the data.
#pragma once

#include <cstdint>
#include <span>

#include "data/scratch_file.h"

namespace gpt {

/// In a packed row, a token's id comes with these flags.
inline constexpr std::int32_t kStartsSample = 1 << 29;
inline constexpr std::int32_t kCountsInLoss = 1 << 30;

/// A part of a mapped `TokenFile`.
struct TokenSpan {
  [[nodiscard]] std::int32_t operator[](std::size_t i) const {
    std::int32_t token = 0;
    for (std::size_t byte = 0; byte < width; ++byte)
      token |= bytes.get()[(first + i) * width + byte] << 8 * byte;
    return token;
  }
  [[nodiscard]] TokenSpan part(std::size_t begin, std::size_t end) const {
    return {.bytes = bytes, .width = width, .first = first + begin, .size = end - begin};
  }

  std::shared_ptr<const unsigned char> bytes;
  std::size_t width = 0;
  std::size_t first = 0;
  std::size_t size = 0;
};

/// Each value takes the fewest bytes that hold the `largest`.
class TokenFile {
 public:
  explicit TokenFile(std::int64_t largest) {
    while (largest >> 8 * width_ > 0) ++width_;
  }

  void append(std::span<const std::int32_t> tokens) {
    std::string bytes;
    for (const std::int32_t token : tokens) {
      for (std::size_t byte = 0; byte < width_; ++byte)
        bytes += static_cast<char>(token >> 8 * byte);
    }
    file_.append(bytes);
  }

  [[nodiscard]] TokenSpan map() const {
    return {.bytes = file_.map(), .width = width_, .size = file_.size() / width_};
  }

 private:
  std::size_t width_ = 1;
  ScratchFile file_;
};

}  // namespace gpt
