// The sizes into which a product is cut, from the largest to the smallest:
//
//   panel  (M, N) piece of the result. The guard judges it, and the threads meet after it.
//   stage  A range of K that is packed at a time. A panel's sums wait in memory between stages.
//   tile   (M, N) piece of a panel, which one thread takes at a time.
//   block  `GemmFormat::kc` values of a stage, for which the sums stay in registers.
//
// None depends on the number of threads, so neither do the guard's choices.
#pragma once

#include <cstdint>

namespace ampengine::kernels::cpu {

/// An operand is packed again for each panel, which at this size takes under 3% of the time of its
/// multiply-adds.
inline constexpr int kPanelSide = 1152;

/// The 32-bit words of a row in a stage. A thread keeps one side of the panel packed, which then
/// takes up to 3.4 MiB: about its share of a level 3 cache.
inline constexpr int kStageWords = 768;
inline constexpr int kMostStageBlocks = kStageWords / 128;
inline constexpr int kMostStageGroups = kStageWords / 32;

/// A tile's block of B (192 columns of up to 256 words) and its sums take 270 KiB, half of the
/// smallest level 2 cache. Both sides are multiples of every register tile's.
inline constexpr int kTileRows = 96;
inline constexpr int kTileColumns = 192;
/// A small panel is cut into smaller tiles until it has this many, so that no thread waits long for
/// the last one.
inline constexpr int kEnoughTiles = 24;
inline constexpr int kMostTiles = (kPanelSide / kTileRows) * (kPanelSide / kTileColumns);
static_assert(2 * kEnoughTiles <= kMostTiles);

/// Products with up to this many rows are not packed, and read B in place.
inline constexpr int kMostThinRows = 8;

inline std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
inline std::int64_t round_up(std::int64_t a, std::int64_t b) { return divide_up(a, b) * b; }

/// `[0, length)` in `count` nearly equal parts, which start at multiples of `unit`.
struct Partition {
  /// `most`, the limit of a part's size, is a multiple of `step`.
  Partition(std::int64_t size, std::int64_t step, std::int64_t most)
      : length(size), unit(step), units(divide_up(size, step)), count(divide_up(size, most)) {}

  [[nodiscard]] std::int64_t start(std::int64_t part) const {
    return part == 0 ? 0 : part == count ? length : units * part / count * unit;
  }
  [[nodiscard]] int size(std::int64_t part) const {
    return static_cast<int>(start(part + 1) - start(part));
  }

  std::int64_t length, unit, units, count;
};

}  // namespace ampengine::kernels::cpu
