#pragma once

#include <array>
#include <bitset>
#include <span>

#include "kernels/gemm/driver.h"

namespace ampengine::kernels::cpu {

enum class Side : std::uint8_t { kA, kB };

/// The blocks of one stage. Each is `kc` values of one term's K, from `k` on.
struct Stage {
  struct KBlock {
    int term;
    std::int64_t k;
    int kc;
  };
  std::span<const KBlock> blocks;
  std::int64_t number;
  bool last;
};

/// The rows of A or of B that one tile multiplies, packed for one stage.
struct PackedPart {
  std::array<PackedBlock, kMostStageBlocks> blocks;
  int groups;  ///< Of all blocks. Their scales and squares follow those of the first.
};

/// One thread's packed parts of one operand. Each is packed when a tile first needs it, and kept
/// for as long as the key stays the same.
///
/// Threads do not share them: on a processor of several dies, fetching a packed value from another
/// core's cache takes longer than packing it again.
class PackedOperand {
 public:
  /// Tells apart everything that a part's number can mean. `call` is never used twice, so nothing
  /// outlives one call of `gemm`, and nothing can be stale.
  struct Key {
    std::uint64_t call = 0;
    const GemmFormat* format = nullptr;
    Side side = Side::kA;
    std::int64_t first_row = 0;
    std::int64_t rows = 0;
    std::int64_t stage = 0;
    std::int64_t parts = 0;

    bool operator==(const Key&) const = default;
  };

  /// The part of `panel` that `parts` cuts out, or null if the format cannot hold its values. With
  /// `writes_cast`, it is this call that fills the part's rows of `Operand::cast`.
  const PackedPart* get(const InstructionSet& set, const Key& key, const GemmProblem& panel,
                        const Stage& stage, const Partition& parts, std::int64_t part,
                        bool writes_cast);

 private:
  /// Each part is padded to whole strips, which have up to 32 rows.
  static constexpr int kMostRows = kPanelSide + 32 * kMostTiles;

  alignas(64) float words_[kMostRows * kStageWords];
  alignas(64) float scales_[2 * kMostRows * kMostStageGroups];
  PackedPart parts_[kMostTiles];
  Key key_;
  std::bitset<kMostTiles> is_packed_;
};

}  // namespace ampengine::kernels::cpu
