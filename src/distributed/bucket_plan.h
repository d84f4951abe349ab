// Cuts parameters into the buckets in which they travel.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "distributed/sharding.h"

namespace ampengine::distributed {

/// A bucket is a matrix, whose row r holds parts of rank r's shards. This is one tensor's block in
/// it: `rows` stretches of the tensor's memory, `stride` apart.
struct Block {
  std::size_t tensor;
  std::int64_t first_row, rows;
  std::int64_t column, length;
  std::int64_t offset, stride;
};

struct BucketLayout {
  std::int64_t width = 0;
  std::vector<Block> blocks = {};
};

/// Each rank's shards, in the order of `tensors`, form one long row, and buckets are consecutive
/// columns of those rows. A bucket ends with the tensor that brings it to `least` columns, or in
/// the middle of a tensor at `most`. The tensors must all have owners, or none.
std::vector<BucketLayout> plan_buckets(
    std::span<const std::pair<std::size_t, const Sharding*>> tensors, std::int64_t least,
    std::int64_t most);

}  // namespace ampengine::distributed
