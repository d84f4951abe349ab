// The CUDA kernels as functions of block and thread number, so that tests can run a whole grid on
// the host. A launcher calls `run(block, thread)` in each of `kBlockThreads` threads of each block.
// If the kernel has `kReduces`, it then merges the block's results and calls `finish` once.
#pragma once

#include <cstdint>

#include "kernels/backend.h"
#include "kernels/cuda/pack_lanes.h"
#include "kernels/cuda/team.h"
#include "kernels/passes.h"

namespace ampengine::kernels::cuda {

inline constexpr int kBlockThreads = 256;

/// One thread's share of a chunk. Neighbouring threads take neighbouring words.
struct ThreadWalk {
  int thread;

  template <class ElementPass>
  AMPENGINE_INLINE Partial operator()(const ElementPass& pass, int length) const {
    using Stored = typename ElementPass::Stored;
    constexpr int kWidth = kWidestAccess / sizeof(Stored);
    PackLanes<Real<Stored>, kWidth> lanes;
    const int packed = pass.aligned() ? length - length % kWidth : 0;
    if constexpr (ElementPass::kReadOnly) {
      // One load an iteration is too little in flight to fill the memory bus.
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

/// One thread's share of a sum of partials.
AMPENGINE_INLINE Partial strided_sum(const Partial* partials, std::int64_t count, int thread) {
  Partial sum;
  AMPENGINE_UNROLL_FOUR
  for (std::int64_t i = thread; i < count; i += kBlockThreads) sum = merge(sum, partials[i]);
  return sum;
}

/// A block for each chunk.
template <Pass Which>
struct ChunkKernel {
  static constexpr bool kReduces = kPassHasSums<Which>;
  Batch batch;
  const Verdict* verdict;

  [[nodiscard]] AMPENGINE_INLINE bool skips() const {
    return Which != Pass::kScan && Which != Pass::kMultiply && verdict->skip;
  }
  [[nodiscard]] AMPENGINE_INLINE Partial run(std::int64_t block, int thread) const {
    return skips() ? Partial{} : walk_chunk<Which>(batch, verdict, block, ThreadWalk{thread});
  }
  AMPENGINE_INLINE void finish(std::int64_t block, const Partial& sum) const {
    store_partial(batch, block, sum);
  }
};

/// One block.
struct TotalKernel {
  static constexpr bool kReduces = true;
  Batch batch;

  [[nodiscard]] AMPENGINE_INLINE Partial run(std::int64_t /*block*/, int thread) const {
    return strided_sum(batch.partials, batch.chunk_count, thread);
  }
  AMPENGINE_INLINE void finish(std::int64_t /*block*/, const Partial& sum) const {
    *batch.total = sum;
  }
};

/// A block for each slot.
struct TrustKernel {
  static constexpr bool kReduces = true;
  Batch batch;
  const Verdict* verdict;

  [[nodiscard]] AMPENGINE_INLINE Partial run(std::int64_t block, int thread) const {
    const Slot& slot = batch.slots[block];
    return strided_sum(batch.partials + slot.first_chunk, chunks_in(slot.size), thread);
  }
  AMPENGINE_INLINE void finish(std::int64_t block, const Partial& sum) const {
    if (!verdict->skip) set_trust(batch, block, sum);
  }
};

enum class SlotJob : std::uint8_t { kBeginStep, kBlame };

/// A thread for each slot.
template <SlotJob Which>
struct SlotKernel {
  static constexpr bool kReduces = false;
  Batch batch;
  const Verdict* verdict;

  AMPENGINE_INLINE void run(std::int64_t block, int thread) const {
    const std::int64_t index = block * kBlockThreads + thread;
    if (index >= batch.slot_count) return;
    if constexpr (Which == SlotJob::kBlame) {
      blame_slot(batch, *verdict, index);
    } else if (!verdict->skip) {
      begin_step(batch, index);
    }
  }
};

/// One block, of which one thread works.
struct DecideKernel {
  static constexpr bool kReduces = false;
  Decision decision;

  AMPENGINE_INLINE void run(std::int64_t /*block*/, int thread) const {
    if (thread == 0) decide(decision);
  }
};

/// One block, of which one thread works.
struct UpdateScaleKernel {
  static constexpr bool kReduces = false;
  ScalerState* state;
  const ScalerRule* rule;

  AMPENGINE_INLINE void run(std::int64_t /*block*/, int thread) const {
    if (thread == 0) update_scale(*state, *rule);
  }
};

/// The launches of each operation. `Launcher::launch(kernel, blocks, stream)` runs one grid.
template <class Launcher>
class GridBackend final : public Backend {
 public:
  [[nodiscard]] const char* name() const override { return Launcher::kName; }

  void scan(const Batch& batch, Stream stream) const override {
    over_chunks<Pass::kScan>(batch, nullptr, stream);
    launch(TotalKernel{batch}, 1, stream);
  }
  void decide(const Decision& decision, Stream stream) const override {
    launch(DecideKernel{decision}, 1, stream);
  }
  void blame(const Batch& batch, const Verdict* verdict, Stream stream) const override {
    over_slots<SlotJob::kBlame>(batch, verdict, stream);
  }
  void update_scale(ScalerState* state, const ScalerRule* rule, Stream stream) const override {
    launch(UpdateScaleKernel{.state = state, .rule = rule}, 1, stream);
  }
  void multiply(const Batch& batch, const Verdict* verdict, Stream stream) const override {
    over_chunks<Pass::kMultiply>(batch, verdict, stream);
  }
  void adam(const Batch& batch, const Verdict* verdict, Stream stream) const override {
    over_slots<SlotJob::kBeginStep>(batch, verdict, stream);
    if (batch.any_full) over_chunks<Pass::kAdam>(batch, verdict, stream);
    if (batch.any_compact) over_chunks<Pass::kCompactAdam>(batch, verdict, stream);
  }
  void lamb(const Batch& batch, const Verdict* verdict, Stream stream) const override {
    over_slots<SlotJob::kBeginStep>(batch, verdict, stream);
    over_chunks<Pass::kLambMoments>(batch, verdict, stream);
    launch(TrustKernel{.batch = batch, .verdict = verdict}, batch.slot_count, stream);
    over_chunks<Pass::kLambApply>(batch, verdict, stream);
  }
  void muon_momentum(const Batch& batch, const Verdict* verdict, Stream stream) const override {
    over_chunks<Pass::kMuonMomentum>(batch, verdict, stream);
  }
  void muon_apply(const Batch& batch, const Verdict* verdict, Stream stream) const override {
    over_chunks<Pass::kMuonApply>(batch, verdict, stream);
  }

 private:
  template <class Kernel>
  static void launch(const Kernel& kernel, std::int64_t blocks, Stream stream) {
    if (blocks > 0) Launcher::launch(kernel, blocks, stream);  // CUDA refuses an empty grid
  }
  template <Pass Which>
  static void over_chunks(const Batch& batch, const Verdict* verdict, Stream stream) {
    launch(ChunkKernel<Which>{.batch = batch, .verdict = verdict}, batch.chunk_count, stream);
  }
  template <SlotJob Which>
  static void over_slots(const Batch& batch, const Verdict* verdict, Stream stream) {
    const std::int64_t blocks = (batch.slot_count + kBlockThreads - 1) / kBlockThreads;
    launch(SlotKernel<Which>{.batch = batch, .verdict = verdict}, blocks, stream);
  }
};

}  // namespace ampengine::kernels::cuda
