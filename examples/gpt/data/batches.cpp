#include "data/batches.h"

#include <bit>
#include <random>

namespace gpt {
namespace {

std::mt19937_64 generator_for(std::uint64_t seed, std::uint64_t number) {
  std::seed_seq seeds{seed, seed >> 32U, number};
  return std::mt19937_64(seeds);
}

/// Where a random permutation of `count` items takes `index`, without a table of it. Each round is
/// a bijection of the next power of two, and they repeat until the result is in range.
std::uint64_t shuffled(std::uint64_t index, std::uint64_t count, std::mt19937_64 random) {
  const std::uint64_t mask = std::bit_ceil(count) - 1;
  const std::array keys = {random(), random(), random(), random()};
  do {
    for (const std::uint64_t key : keys) {
      index = (index * (key | 1U) + (key >> 32U)) & mask;
      index ^= index >> (std::bit_width(mask) / 2 + 1);
    }
  } while (index >= count);
  return index;
}

}  // namespace

Batch Batch::piece(std::int64_t index, std::int64_t count) const {
  const auto of = [&](const torch::Tensor& all) {
    return all.defined() ? all.tensor_split(count).at(static_cast<std::size_t>(index)) : all;
  };
  return {.tokens = of(tokens), .targets = of(targets), .documents = of(documents)};
}

double Batch::weight() const {
  return documents.defined() ? targets.ne(kIgnored).sum().item<double>()
                             : static_cast<double>(tokens.size(0));
}

Batch Batches::at(std::int64_t number) const {
  const auto length = static_cast<std::size_t>(context + 1);
  const std::size_t packed_rows = tokens.size / length;
  std::mt19937_64 random = generator_for(seed, static_cast<std::uint64_t>(number));
  const torch::Tensor windows = torch::empty(
      {rows, context + 1}, torch::dtype(torch::kInt64).pinned_memory(device.is_cuda()));
  auto* next = windows.data_ptr<std::int64_t>();
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto drawn = static_cast<std::size_t>(number * rows + row);
    const std::size_t start = packed ? length * shuffled(drawn % packed_rows, packed_rows,
                                                         generator_for(seed, drawn / packed_rows))
                                     : random() % (tokens.size - length + 1);
    for (std::size_t i = 0; i < length; ++i) *next++ = tokens[start + i];
  }
  const auto sent = [&](const torch::Tensor& tensor) {
    return (device.is_cuda() ? tensor.pin_memory() : tensor).to(device, /*non_blocking=*/true);
  };
  if (!packed) {
    const torch::Tensor all = sent(windows);
    return {.tokens = all.slice(1, 0, -1), .targets = all.slice(1, 1)};
  }
  const torch::Tensor ids = windows.bitwise_and(kStartsSample - 1);
  const torch::Tensor starts =
      windows.bitwise_and(kStartsSample).ne(0) * torch::arange(context + 1);
  return {.tokens = sent(ids.slice(1, 0, -1).contiguous()),
          .targets = ids.masked_fill(windows.lt(kCountsInLoss), kIgnored).slice(1, 1),
          .documents = sent(std::get<0>(starts.slice(1, 0, -1).cummax(1)))};
}

std::int64_t Batches::distinct() const {
  const std::int64_t packed_rows = static_cast<std::int64_t>(tokens.size) / (context + 1);
  return packed ? (packed_rows + rows - 1) / rows : INT64_MAX;
}

}  // namespace gpt
