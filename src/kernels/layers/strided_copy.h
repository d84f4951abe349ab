#pragma once

#include <cstdint>
#include <span>

#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/threads.h"

namespace ampengine::kernels::cpu {

/// One dimension of a copy, with its strides in elements.
struct CopyAxis {
  std::int64_t size = 1;
  std::int64_t from_stride = 0;
  std::int64_t to_stride = 0;
};

/// Copies between any types and orders in memory, and transposes in registers where the orders
/// differ. No size is 0. It reorders `axes`.
void copy_strided(const InstructionSet& set, const Threads& threads, Array from, Array to,
                  std::span<CopyAxis> axes);

}  // namespace ampengine::kernels::cpu
