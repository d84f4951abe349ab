// Times work that is too short for a process of its own.
#pragma once

#include <algorithm>
#include <chrono>

#include "cases.h"

namespace bench {

/// The mean time of a call, in microseconds.
inline double time_of(const std::function<void()>& work, int repeats) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
             .count() /
         repeats;
}

/// The two take turns. Each is given a number of repeats, and returns their `time_of`.
Json best_times(const auto& ours, const auto& peer, int rounds) {
  constexpr double kSampleMicroseconds = 1000;
  ours(1), peer(1);  // a first call may allocate
  const int repeats = 1 + static_cast<int>(kSampleMicroseconds / std::max(ours(1), peer(1)));
  double best[2] = {HUGE_VAL, HUGE_VAL};
  for (int round = 0; round < rounds; ++round) {
    best[0] = std::min(best[0], ours(repeats));
    best[1] = std::min(best[1], peer(repeats));
  }
  return {{"ours", best[0]}, {"peer", best[1]}};
}

}  // namespace bench
