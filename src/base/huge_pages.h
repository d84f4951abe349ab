#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace ampengine::detail {

/// Each 4 KiB of fresh memory costs a page fault, which takes longer than filling it from a cached
/// file. Huge pages take 512 times fewer. It is advice, which the system may ignore.
inline void ask_for_huge_pages(void* start, std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr)
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace ampengine::detail
