// Four neighbouring threads update one group of compact state, and agree on its scales.
#pragma once

#include "kernels/cuda/pack_lanes.h"
#include "kernels/rules/compact_adam.h"

namespace ampengine::kernels::cuda {

inline constexpr int kTeamThreads = 4;

/// The members whose work one call does. The host cannot run threads in step, so there a team's
/// first thread does the work of all.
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

}  // namespace ampengine::kernels::cuda
