// The CUDA kernels as functions of block and thread number, so that tests can run a whole grid on
// the host. A launcher calls `run(block, thread)` in each of `kBlockThreads` threads of each block.
// If the kernel has `kReduces`, it then merges the block's results and calls `finish` once.
#pragma once

#include <cstdint>

#include "kernels/backend.h"
#include "kernels/cuda/pack_lanes.h"
#include "kernels/passes.h"
#include "kernels/rules/compact_adam.h"

namespace ampengine::kernels::cuda {

// A team is four neighbouring threads, which update one group of compact state together.

inline constexpr int kTeamThreads = 4;

/// Which of the team's threads one call does the work of. The host cannot run threads in lockstep,
/// so there a team's first thread does the work of all.
#ifdef __CUDA_ARCH__
inline constexpr int kMembersInCall = 1;
#else
inline constexpr int kMembersInCall = kTeamThreads;
#endif

/// The largest of the team's peaks. All members call it, and have then read the old scales.
AMPENGINE_INLINE Moments<float> team_peaks(Moments<float> peaks, [[maybe_unused]] int thread) {
#ifdef __CUDA_ARCH__
  const unsigned team = ((1U << kTeamThreads) - 1)
                        << (thread % warpSize / kTeamThreads * kTeamThreads);
  AMPENGINE_UNROLL
  for (int distance = 1; distance < kTeamThreads; distance *= 2) {
    peaks = larger(peaks, {.first = __shfl_xor_sync(team, peaks.first, distance),
                           .root = __shfl_xor_sync(team, peaks.root, distance)});
  }
  __syncwarp(team);  // a shuffle alone does not order accesses to memory
#endif
  return peaks;
}

/// Every thread of the team calls this with the same whole, aligned group.
template <class GroupPass>
AMPENGINE_INLINE void update_as_team(const GroupPass& pass, int group, int thread) {
  constexpr int kWidth = kGroupSize / kTeamThreads;
  using Lanes = PackLanes<float, kWidth>;
  using One = ScalarLanes<float>;
  const int member = thread % kTeamThreads;
  if (member % kMembersInCall != 0) return;

  const Moments<float> old = pass.template decayed<One>(*pass.scales_at(group));
  const std::uint32_t key = pass.template keys<One>(group);
  Moments<typename Lanes::Floats> moments[kMembersInCall];
  Moments<float> peaks = {};
  for (int k = 0; k < kMembersInCall; ++k) {
    moments[k] = pass.template update<Lanes>({group, (member + k) * kWidth, key}, old);
    AMPENGINE_UNROLL
    for (int i = 0; i < kWidth; ++i)
      peaks =
          larger(peaks, {.first = fabsf(moments[k].first.at[i]), .root = moments[k].root.at[i]});
  }
  const Moments<float> scales = next_scales<One>(old, team_peaks(peaks, thread));
  if (member == 0) *pass.scales_at(group) = pass.template stored<One>(scales);
  for (int k = 0; k < kMembersInCall; ++k)
    pass.template store_codes<Lanes>({group, (member + k) * kWidth, key}, moments[k], scales);
}

inline constexpr int kBlockThreads = 256;

/// One thread's share of a chunk. Neighbouring threads take neighbouring words.
struct ThreadWalk {
  int thread;

  template <class ElementPass>
  AMPENGINE_INLINE Sums operator()(const ElementPass& pass, int length) const {
    using Stored = typename ElementPass::Stored;
    constexpr int kWidth = kWidestAccess / sizeof(Stored);
    PackLanes<Real<Stored>, kWidth> lanes;
    const int packed = pass.aligned() ? length - length % kWidth : 0;
    if constexpr (ElementPass::kReadOnly) {
      // Unrolled, as one load in flight for each thread cannot saturate the memory bus.
      AMPENGINE_UNROLL_FOUR
      for (int i = thread * kWidth; i < packed; i += kBlockThreads * kWidth) pass(lanes, i);
    } else {
      for (int i = thread * kWidth; i < packed; i += kBlockThreads * kWidth) pass(lanes, i);
    }
    for (int i = packed + thread; i < length; i += kBlockThreads) pass(lanes.scalar, i);
    return lanes.scalar.sums();
  }

  /// A team takes a whole group. One thread takes a group that is short or misaligned.
  template <class GroupPass>
  AMPENGINE_INLINE void in_groups(const GroupPass& pass, int length) const {
    const int whole = pass.aligned() ? length / kGroupSize : 0;
    for (int group = thread / kTeamThreads; group < whole; group += kBlockThreads / kTeamThreads)
      update_as_team(pass, group, thread);
    for (int group = whole + thread; group * kGroupSize < length; group += kBlockThreads)
      pass.update_group(group, length);
  }
};

/// A block for each chunk.
template <class Pass>
struct ChunkKernel {
  static constexpr bool kReduces = Pass::kHasSums;
  PassInputs in;

  [[nodiscard]] AMPENGINE_INLINE Sums run(std::int64_t block, int thread) const {
    return Pass::is_due(in) ? Pass::run(in, block, ThreadWalk{thread}) : Sums{};
  }
  AMPENGINE_INLINE void finish(std::int64_t block, const Sums& sums) const {
    store_sums(in.table, block, sums);
  }
};

/// A thread for each row.
template <class Pass>
struct RowKernel {
  static constexpr bool kReduces = false;
  PassInputs in;

  AMPENGINE_INLINE void run(std::int64_t block, int thread) const {
    const std::int64_t index = block * kBlockThreads + thread;
    if (index < in.table.row_count && Pass::is_due(in)) Pass::run(in, index);
  }
};

/// A block for each range of chunks.
template <class Pass>
struct SumKernel {
  static constexpr bool kReduces = true;
  PassInputs in;

  [[nodiscard]] AMPENGINE_INLINE Sums run(std::int64_t block, int thread) const {
    const Span chunks = Pass::chunks(in.table, block);
    Sums sums;
    AMPENGINE_UNROLL_FOUR
    for (std::int64_t i = thread; i < chunks.length; i += kBlockThreads)
      sums = merge(sums, in.table.chunk_sums[chunks.offset + i]);
    return sums;
  }
  AMPENGINE_INLINE void finish(std::int64_t block, const Sums& sums) const {
    if (Pass::is_due(in)) Pass::finish(in, block, sums);
  }
};

/// One block, of which one thread works.
struct DecideKernel {
  static constexpr bool kReduces = false;
  DecisionInputs inputs;

  AMPENGINE_INLINE void run(std::int64_t /*block*/, int thread) const {
    if (thread == 0) decide(inputs);
  }
};

/// One block, of which one thread works.
struct UpdateScaleKernel {
  static constexpr bool kReduces = false;
  LossScaleState* state;
  const LossScaleOptions* options;

  AMPENGINE_INLINE void run(std::int64_t /*block*/, int thread) const {
    if (thread == 0) update_scale(*state, *options);
  }
};

/// The launches of each operation. `Launcher::launch(kernel, blocks, stream)` runs one grid.
template <class Launcher>
class GridBackend final : public Backend {
 public:
  [[nodiscard]] const char* name() const override { return Launcher::kName; }

  void run(int pass, const PassInputs& in, Stream stream) const override {
    AllPasses::visit(pass, [&]<class Pass>() {
      if constexpr (Pass::kOver == Over::kChunks) {
        launch(ChunkKernel<Pass>{in}, in.table.chunk_count, stream);
      } else if constexpr (Pass::kOver == Over::kRows) {
        launch(RowKernel<Pass>{in}, (in.table.row_count + kBlockThreads - 1) / kBlockThreads,
               stream);
      } else if constexpr (Pass::kOver == Over::kSums) {
        launch(SumKernel<Pass>{in}, Pass::count(in.table), stream);
      }
    });
  }
  void decide(const DecisionInputs& inputs, Stream stream) const override {
    launch(DecideKernel{inputs}, 1, stream);
  }
  void update_scale(LossScaleState* state, const LossScaleOptions* options,
                    Stream stream) const override {
    launch(UpdateScaleKernel{.state = state, .options = options}, 1, stream);
  }

 private:
  template <class Kernel>
  static void launch(const Kernel& kernel, std::int64_t blocks, Stream stream) {
    if (blocks > 0) Launcher::launch(kernel, blocks, stream);  // CUDA refuses an empty grid
  }
};

}  // namespace ampengine::kernels::cuda
