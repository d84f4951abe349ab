// Tokens on disk, so that memory does not grow with the data.
#pragma once

#include <cstdint>
#include <span>

#include "ampengine/lm/data/corpus.h"
#include "data/scratch_file.h"

namespace ampengine::lm {

/// In a packed row, a token's id comes with these flags.
inline constexpr std::int32_t kStartsSample = 1 << 29;
inline constexpr std::int32_t kCountsInLoss = 1 << 30;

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

}  // namespace ampengine::lm
