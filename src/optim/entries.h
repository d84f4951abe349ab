// Turns parameters of any layout into the dense, matching arrays that kernels need.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/tables.h"
#include "runtime/layout.h"

namespace ampengine::detail {

class Masters;
struct FusedOptions;

/// One parameter's tensors: dense, with their elements in the same order. Only `grad` is defined
/// unless the entry is for a fused update.
struct Entry {
  std::size_t parameter = 0;  ///< Its place in the list that was gathered.
  std::int32_t group = 0;
  double norm_share = 1;  ///< See `kernels::Slot`.
  at::Tensor grad = {};
  at::Tensor weight = {};
  at::Tensor master = {};     ///< With one, `weight` is 16-bit, and `grad` the same or fp32.
  at::Tensor remainder = {};  ///< The same.
  at::Tensor exp_avg = {};
  at::Tensor exp_avg_sq = {};
  at::Tensor step = {};
  at::Tensor scales = {};
  at::Tensor direction = {};
  kernels::Method method = kernels::Method::kAdam;
  const FusedOptions* options = nullptr;  ///< Its group's.
};

struct Entries {
  std::vector<Entry> entries;
  std::vector<kernels::Hyper> groups;
  /// Tensors that kernels cannot address, each with the dense stand-in that they get.
  std::vector<std::pair<at::Tensor, at::Tensor>> stand_ins;

  /// Sets each `norm_share` for a norm over all ranks.
  void share_among_ranks(const std::vector<at::Tensor>& parameters);
  /// Call before the kernels write to the gradients: ends any copy-on-write sharing.
  void own_gradients() const;
  /// Call after the kernels wrote: copies stand-ins back, and tells autograd of the writes.
  void finish_writing() const;
};

/// The places of entries whose `member` overlaps an earlier entry's in memory.
std::vector<std::size_t> overlapping(const std::vector<Entry>& entries, at::Tensor Entry::* member);

enum class Access : std::uint8_t { kRead, kWrite };

/// The gradients that exist. For writing, a sparse gradient is replaced by its coalesced form, and
/// one that shares memory with another by a copy, so that each value is multiplied once.
Entries gather_gradients(const std::vector<at::Tensor>& parameters, Access access,
                         const char* call);

/// Gradients, weights and state of a fused optimizer. Creates the state where it is missing.
/// `masters` may be null.
Entries gather_for_update(torch::optim::Optimizer& optimizer, Masters* masters, const char* call);

}  // namespace ampengine::detail
