// nanoGPT's and llm.c's .bin files.
#pragma once

#include <functional>
#include <span>

#include "base/text_reader.h"

namespace ampengine::lm {

using UseIds = std::function<void(std::span<const std::int32_t>)>;

/// Throws for an id that is not below `limit`.
void read_ids(ByteReader bytes, std::int64_t limit, const UseIds& use,
              const std::function<void(std::uint64_t position)>& show);

}  // namespace ampengine::lm
