#pragma once

#include <atomic>
#include <optional>

#include "kernels/gemm/guard.h"
#include "kernels/gemm/packed_operand.h"

namespace ampengine::kernels::cpu {

/// Multiplies one panel of the result in one format: for each stage, the threads share out its
/// tiles.
class Panel {
 public:
  /// What all panels of one product have in common.
  struct Call {
    const InstructionSet& set;
    const Threads& threads;
    std::uint64_t number;  ///< See `PackedOperand::Key`.
    /// Each thread keeps this operand, the smaller one, packed. The other streams past it: the
    /// threads take different parts of it, and each meets all parts of the kept one in a row.
    Side kept;
  };

  Panel(const Call& call, const GemmFormat& format, const GemmProblem& problem);

  /// Returns false if a guarded format gave up, and the whole panel must be done in fp32.
  bool multiply();
  [[nodiscard]] const std::optional<Guard>& guard() const { return guard_; }
  /// The problem for doing any of the panel again, with a copy of an addend that was overwritten.
  [[nodiscard]] GemmProblem to_repeat() const;

 private:
  /// The memory of the thread that calls `gemm`, of which each tile uses its own piece.
  struct Scratch {
    static constexpr int kPadded = kPanelSide + 16;
    alignas(64) float sums[kPadded * kPadded];  ///< From one stage to the next.
    float addend[kPanelSide * kPanelSide];
    Guard::Scratch guard;
  };

  void run_tile(const Stage& stage, std::int64_t streamed_part, std::int64_t kept_part);
  [[nodiscard]] const PackedPart* pack(Side side, const Stage& stage, Guard::Tile tile) const;
  [[nodiscard]] TileSums sums_of(const Stage& stage, Guard::Tile tile) const;
  void multiply_tile(const Stage& stage, const PackedPart& a, const PackedPart& b,
                     const TileSums& sums, const SquaredNorms& norms) const;
  [[nodiscard]] const Partition& kept() const { return call_.kept == Side::kA ? rows_ : columns_; }
  [[nodiscard]] const Partition& streamed() const {
    return call_.kept == Side::kA ? columns_ : rows_;
  }

  const Call& call_;
  const GemmFormat& format_;
  const GemmProblem& problem_;
  Scratch& scratch_ = thread_scratch<Scratch>();
  Partition rows_;
  Partition columns_;
  Matrix saved_addend_;  ///< Absent until `out` is about to overwrite an addend that it is.
  std::optional<Guard> guard_;
  std::atomic<std::int64_t> hopeless_probes_ = 0;
  std::atomic<bool> has_given_up_ = false;
};

}  // namespace ampengine::kernels::cpu
