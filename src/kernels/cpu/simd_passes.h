#pragma once

#include <type_traits>

#include "kernels/cpu/group_walk.h"
#include "kernels/passes.h"
#include "kernels/simd/simd_lanes.h"

namespace ampengine::kernels::cpu {

/// Whole vectors, then the rest one by one. fp64 is rare and takes the second loop alone.
template <class Lanes>
struct SimdWalk {
  template <class ElementPass>
  AMPENGINE_INLINE Partial operator()(const ElementPass& pass, int length) const {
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

template <class Isa, Pass Which>
void run_chunks(const Batch& batch, const Verdict* verdict, std::int64_t begin, std::int64_t end) {
  for (std::int64_t chunk = begin; chunk < end; ++chunk) {
    Partial sums;
    if constexpr (Which == Pass::kLambMoments) {
      // With two sums in fp64, this pass would be bound by arithmetic instead of memory.
      using Quick = QuickLanes<Isa>;
      sums = walk_chunk<Which>(batch, verdict, chunk, SimdWalk<Quick>{});
      if (!Quick::in_range(sums.squares) || !Quick::in_range(sums.direction_squares)) {
        run_chunks<Isa, Pass::kLambSums>(batch, verdict, chunk, chunk + 1);
        continue;
      }
    } else if constexpr (Which == Pass::kCompactAdam) {
      walk_chunk<Which>(batch, verdict, chunk, GroupWalk<Isa>{});
    } else {
      sums = walk_chunk<Which>(batch, verdict, chunk, SimdWalk<SimdLanes<Isa>>{});
    }
    if (kPassHasSums<Which>) store_partial(batch, chunk, sums);
  }
}

template <class Isa>
void run_pass(Pass pass, const Batch& batch, const Verdict* verdict, std::int64_t begin,
              std::int64_t end) {
  switch (pass) {
    case Pass::kScan:
      return run_chunks<Isa, Pass::kScan>(batch, verdict, begin, end);
    case Pass::kMultiply:
      return run_chunks<Isa, Pass::kMultiply>(batch, verdict, begin, end);
    case Pass::kAdam:
      return run_chunks<Isa, Pass::kAdam>(batch, verdict, begin, end);
    case Pass::kLambMoments:
      return run_chunks<Isa, Pass::kLambMoments>(batch, verdict, begin, end);
    case Pass::kLambSums:
      return run_chunks<Isa, Pass::kLambSums>(batch, verdict, begin, end);
    case Pass::kLambApply:
      return run_chunks<Isa, Pass::kLambApply>(batch, verdict, begin, end);
    case Pass::kCompactAdam:
      return run_chunks<Isa, Pass::kCompactAdam>(batch, verdict, begin, end);
    case Pass::kMuonMomentum:
      return run_chunks<Isa, Pass::kMuonMomentum>(batch, verdict, begin, end);
    case Pass::kMuonApply:
      return run_chunks<Isa, Pass::kMuonApply>(batch, verdict, begin, end);
  }
}

}  // namespace ampengine::kernels::cpu
