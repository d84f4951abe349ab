#include "distributed/bucket_plan.h"

#include <algorithm>

namespace ampengine::distributed {
namespace {

/// Adds the elements from `from` on of each of the tensor's shards, at `column`.
void add_blocks(std::size_t tensor, const Sharding& sharding, std::int64_t from,
                std::int64_t length, std::int64_t column, BucketLayout& bucket) {
  Block block{.tensor = tensor,
              .first_row = sharding.owner.value_or(0),
              .rows = 1,
              .column = column,
              .length = length,
              .offset = from,
              .stride = sharding.longest};
  if (sharding.owner) return bucket.blocks.push_back(block);
  // The tensor may end within one rank's stretch, and later ranks then have none.
  const std::int64_t left = sharding.elements - from;
  block.rows = left < length ? 0 : (left - length) / block.stride + 1;
  if (block.rows > 0) bucket.blocks.push_back(block);
  block.first_row = std::exchange(block.rows, 1);
  block.offset += block.first_row * block.stride;
  block.length = sharding.elements - block.offset;
  if (block.length > 0) bucket.blocks.push_back(block);
}

}  // namespace

std::vector<BucketLayout> plan_buckets(
    std::span<const std::pair<std::size_t, const Sharding*>> tensors, std::int64_t least,
    std::int64_t most) {
  if (tensors.empty()) return {};
  const Sharding& first = *tensors.front().second;
  std::vector<std::int64_t> row_ends(first.owner ? static_cast<std::size_t>(first.ranks) : 1);
  std::vector<std::int64_t> starts;       // of the tensors
  std::vector<std::int64_t> edges = {0};  // of the buckets
  const auto end_buckets = [&](std::int64_t filled, std::int64_t at_least) {
    while (filled - edges.back() >= at_least)
      edges.push_back(std::min(filled, edges.back() + most));
  };
  for (const auto& [tensor, sharding] : tensors) {
    std::int64_t& end = row_ends[static_cast<std::size_t>(sharding->owner.value_or(0))];
    starts.push_back(std::exchange(end, end + sharding->longest));
    end_buckets(std::ranges::min(row_ends), least);
  }
  end_buckets(std::ranges::max(row_ends), 1);

  std::vector<BucketLayout> buckets;
  for (std::size_t i = 0; i + 1 < edges.size(); ++i)
    buckets.push_back({.width = edges[i + 1] - edges[i]});
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [tensor, sharding] = tensors[i];
    const std::int64_t end = starts[i] + sharding->longest;
    auto next_edge = std::ranges::upper_bound(edges, starts[i]);
    for (std::int64_t at = starts[i]; at < end; at = *next_edge++) {
      add_blocks(tensor, *sharding, at - starts[i], std::min(end, *next_edge) - at,
                 at - next_edge[-1],
                 buckets[static_cast<std::size_t>(next_edge - edges.begin() - 1)]);
    }
  }
  return buckets;
}

}  // namespace ampengine::distributed
