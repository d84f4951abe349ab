#pragma once

#include <torch/types.h>

#include <algorithm>
#include <random>
#include <span>

namespace gpt {

/// Random windows of a text. A batch depends on the seed and its own number alone.
struct Batches {
  std::span<const std::int32_t> text;
  std::int64_t rows;
  std::int64_t context;
  std::uint64_t seed;
  torch::Device device;

  /// [rows, context + 1]: each row's inputs and, one further on, its targets.
  [[nodiscard]] torch::Tensor at(std::int64_t number) const {
    std::seed_seq seeds{seed, seed >> 32U, static_cast<std::uint64_t>(number)};
    std::mt19937_64 random(seeds);
    const torch::Tensor windows = torch::empty(
        {rows, context + 1}, torch::dtype(torch::kInt64).pinned_memory(device.is_cuda()));
    const auto length = static_cast<std::size_t>(context + 1);
    auto* next = windows.data_ptr<std::int64_t>();
    for (std::int64_t row = 0; row < rows; ++row) {
      next =
          std::ranges::copy(text.subspan(random() % (text.size() - length + 1), length), next).out;
    }
    return windows.to(device, /*non_blocking=*/true);
  }
};

}  // namespace gpt
