#pragma once

#include <torch/types.h>

#include "data/token_file.h"

namespace gpt {

/// The target of a token that does not count, as in LibTorch's `cross_entropy`.
inline constexpr std::int64_t kIgnored = -100;

/// Each tensor is int64 [rows, time].
struct Batch {
  torch::Tensor tokens;
  /// For packed samples they stay on the CPU, where the loss skips the ignored ones without a wait.
  torch::Tensor targets;
  /// Where each token's sample starts in its row. Undefined for running text.
  torch::Tensor documents = {};

  /// Piece `index` of `count`, by rows.
  [[nodiscard]] Batch piece(std::int64_t index, std::int64_t count) const;
  /// In proportion to the targets that count.
  [[nodiscard]] double weight() const;
};

/// A batch depends on the seed and its own number alone.
struct Batches {
  TokenSpan tokens;
  bool packed;
  std::int64_t rows;
  std::int64_t context;
  std::uint64_t seed;
  torch::Device device;

  /// Random windows of a running text. Packed rows come once each, then again in another order.
  [[nodiscard]] Batch at(std::int64_t number) const;
  /// Steps count from 1, and the first takes the first packed rows.
  [[nodiscard]] Batch for_step(std::int64_t step) const { return at(packed ? step - 1 : step); }
  /// How many batches it takes until all come again.
  [[nodiscard]] std::int64_t distinct() const;
};

}  // namespace gpt
