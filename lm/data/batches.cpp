#include "ampengine/lm/data/batches.h"

#include <bit>
#include <random>

#include "data/token_file.h"

namespace ampengine::lm {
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

/// Where the packed row starts that comes at this place, counted over all epochs.
std::size_t packed_start(const Sequences& data, std::uint64_t seed, std::int64_t place) {
  const std::int64_t count = data.rows();
  return (data.context + 1) * shuffled(place % count, count, generator_for(seed, place / count));
}

Batch batch_from(const Sequences& data, const std::vector<std::size_t>& places,
                 torch::Device device) {
  const torch::Tensor windows =
      torch::empty({std::ssize(places), data.context + 1},
                   torch::dtype(torch::kInt64).pinned_memory(device.is_cuda()));
  auto* next = windows.data_ptr<std::int64_t>();
  for (const std::size_t start : places) {
    for (std::int64_t i = 0; i <= data.context; ++i) *next++ = data.tokens[start + i];
  }
  const auto sent = [&](const torch::Tensor& tensor) {
    return (device.is_cuda() ? tensor.pin_memory() : tensor).to(device, /*non_blocking=*/true);
  };
  if (!data.packed) {
    const torch::Tensor all = sent(windows);
    return {.tokens = all.slice(1, 0, -1), .targets = all.slice(1, 1)};
  }
  const torch::Tensor ids = windows.bitwise_and(kStartsSample - 1);
  const torch::Tensor starts =
      windows.bitwise_and(kStartsSample).ne(0) * torch::arange(data.context + 1);
  return {.tokens = sent(ids.slice(1, 0, -1).contiguous()),
          .targets = ids.masked_fill(windows.lt(kCountsInLoss), kIgnored).slice(1, 1),
          .documents = sent(std::get<0>(starts.slice(1, 0, -1).cummax(1)))};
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

Batch Batches::for_step(std::int64_t step) const {
  if (step < 1 || rows < 1)
    throw std::invalid_argument("for_step: steps count from 1, and a batch needs a row");
  const auto length = static_cast<std::size_t>(data.context + 1);
  std::mt19937_64 random = generator_for(seed, static_cast<std::uint64_t>(step));
  std::vector<std::size_t> starts;
  for (std::int64_t row = (step - 1) * rows; row < step * rows; ++row) {
    starts.push_back(data.packed ? packed_start(data, seed, row)
                                 : random() % (data.tokens.size - length + 1));
  }
  return batch_from(data, starts, device);
}

std::int64_t Batches::count_for_validation(std::int64_t most_rows) const {
  if (rows < 1) throw std::invalid_argument("for_validation: a batch needs a row");
  return (std::min(most_rows, data.rows()) + rows - 1) / rows;
}

// A running text's windows are spread evenly.
Batch Batches::for_validation(std::int64_t number, std::int64_t most_rows) const {
  if (number < 0 || number >= count_for_validation(most_rows))
    throw std::invalid_argument(c10::str("for_validation: there is no batch ", number));
  const std::int64_t total = std::min(most_rows, data.rows());
  const std::int64_t last_start = static_cast<std::int64_t>(data.tokens.size) - data.context - 1;
  const std::int64_t stride = last_start / std::max<std::int64_t>(total - 1, 1);
  std::vector<std::size_t> starts;
  for (std::int64_t row = number * rows; row < std::min((number + 1) * rows, total); ++row)
    starts.push_back(data.packed ? packed_start(data, seed, row) : row * stride);
  return batch_from(data, starts, device);
}

}  // namespace ampengine::lm
