#pragma once

#include <torch/types.h>

#include "ampengine/lm/data/corpus.h"

namespace ampengine::lm {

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
  /// Steps count from 1. A running text gives random windows. Packed rows come once each, and then
  /// again in another order.
  [[nodiscard]] Batch for_step(std::int64_t step) const;

  /// These two go through up to `most_rows` rows once, and through the same ones whatever the size
  /// of a batch, so the last batch may be short. Batches count from 0.
  [[nodiscard]] std::int64_t count_for_validation(std::int64_t most_rows) const;
  [[nodiscard]] Batch for_validation(std::int64_t number, std::int64_t most_rows) const;

  Sequences data;
  std::int64_t rows = 1;
  std::uint64_t seed = 0;
  torch::Device device = torch::kCPU;
};

}  // namespace ampengine::lm
