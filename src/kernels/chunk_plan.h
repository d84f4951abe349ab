#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/tables.h"

namespace ampengine::kernels {

/// Cuts the slots into chunks: sets each `first_chunk` and fills `Batch::chunk_slots`.
inline void plan_chunks(std::span<Slot> slots, std::vector<std::int32_t>& chunk_slots) {
  chunk_slots.clear();
  for (std::size_t i = 0; i < slots.size(); ++i) {
    slots[i].first_chunk = static_cast<std::int64_t>(chunk_slots.size());
    chunk_slots.insert(chunk_slots.end(), static_cast<std::size_t>(chunks_in(slots[i].size)),
                       static_cast<std::int32_t>(i));
  }
}

}  // namespace ampengine::kernels
