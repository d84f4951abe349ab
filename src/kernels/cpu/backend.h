// Runs the optimizer's passes on the CPU: shares out the chunks, and walks each in SIMD vectors.
#pragma once

#include <type_traits>

#include "kernels/backend.h"
#include "kernels/cpu/group_walk.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/threads.h"
#include "kernels/passes.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

/// Whole vectors, then the rest one by one. fp64 is rare and takes the second loop alone.
template <class Lanes>
struct SimdWalk {
  template <class ElementPass>
  AMPENGINE_INLINE Sums operator()(const ElementPass& pass, int length) const {
    using T = Real<typename ElementPass::Stored>;
    Lanes wide;
    ScalarLanes<T> rest;
    int i = 0;
    if constexpr (std::is_same_v<T, float>) {
      constexpr int kWidth = Lanes::kWidth;
      for (; i + kWidth <= length; i += kWidth) pass(wide, i);
    }
    for (; i < length; ++i) pass(rest, i);
    return merge(wide.sums(), rest.sums());
  }
};

template <class Isa, class Pass>
void run_chunks(const PassInputs& in, std::int64_t begin, std::int64_t end) {
  for (std::int64_t chunk = begin; chunk < end; ++chunk) {
    Sums sums;
    if constexpr (requires { typename Pass::Again; }) {
      // With two sums in fp64, this pass would be bound by arithmetic instead of memory.
      using Quick = QuickLanes<Isa>;
      sums = Pass::run(in, chunk, SimdWalk<Quick>{});
      if (!Quick::in_range(sums.squares) || !Quick::in_range(sums.direction_squares))
        sums = Pass::Again::run(in, chunk, SimdWalk<SimdLanes<Isa>>{});
    } else if constexpr (Pass::kInGroups) {
      Pass::run(in, chunk, GroupWalk<Isa>{});
    } else {
      sums = Pass::run(in, chunk, SimdWalk<SimdLanes<Isa>>{});
    }
    if (Pass::kHasSums) store_sums(in.table, chunk, sums);
  }
}

/// Compiled once for each instruction set, as `InstructionSet::run_pass`.
template <class Isa>
void run_pass(int pass, const PassInputs& in, std::int64_t begin, std::int64_t end) {
  AllPasses::visit(pass, [&]<class Pass>() {
    if constexpr (Pass::kOver == Over::kChunks) run_chunks<Isa, Pass>(in, begin, end);
  });
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const InstructionSet& set, Threads threads) : set_(&set), threads_(threads) {}

  [[nodiscard]] const char* name() const override { return set_->name; }

  void run(int pass, const PassInputs& in, Stream /*stream*/) const override {
    AllPasses::visit(pass, [&]<class Pass>() {
      if (!Pass::is_due(in)) return;
      if constexpr (Pass::kOver == Over::kChunks) {
        constexpr std::int64_t kGrain = 4;  // fewer chunks are not worth waking a thread for
        share_out(
            threads_, in.table.chunk_count, kGrain,
            [&](std::int64_t begin, std::int64_t end) { set_->run_pass(pass, in, begin, end); });
      } else if constexpr (Pass::kOver == Over::kRows) {
        for (std::int64_t i = 0; i < in.table.row_count; ++i) Pass::run(in, i);
      } else if constexpr (Pass::kOver == Over::kSums) {
        for (std::int64_t i = 0; i < Pass::count(in.table); ++i) {
          const Span chunks = Pass::chunks(in.table, i);
          Sums sums;
          for (std::int64_t k = 0; k < chunks.length; ++k)
            sums = merge(sums, in.table.chunk_sums[chunks.offset + k]);
          Pass::finish(in, i, sums);
        }
      }
    });
  }

  void decide(const DecisionInputs& inputs, Stream /*stream*/) const override {
    kernels::decide(inputs);
  }
  void update_scale(LossScaleState* state, const LossScaleOptions* options,
                    Stream /*stream*/) const override {
    kernels::update_scale(*state, *options);
  }

 private:
  const InstructionSet* set_;
  Threads threads_;
};

}  // namespace ampengine::kernels::cpu
