#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "kernels/cpu/subnormals.h"

namespace ampengine::kernels::cpu {

/// The threads that kernels may use. The library passes LibTorch's, so there is one pool.
struct Threads {
  int (*count)();
  /// Calls `work(context, copy)` for each copy, side by side where it can, and waits for them.
  void (*run)(int copies, void (*work)(const void*, int), const void* context);
};

/// For work inside what is already one thread's share.
inline constexpr Threads kThisThread = {.count = [] { return 1; }, .run = nullptr};

/// Hands out `[0, size)` in pieces. Each thread starts on an even share of its own, as in
/// `at::parallel_for`, so that it finds in its cache the rows that it wrote for the last operator.
/// It then helps with the other shares, so that uneven work or a slow core leaves no thread idle.
class WorkQueue {
 public:
  WorkQueue(std::int64_t size, std::int64_t piece, int threads)
      : size_(size), piece_(piece), shares_(static_cast<std::size_t>(threads)) {
    const std::int64_t pieces = (size + piece - 1) / piece;
    for (int i = 0; i < threads; ++i) {
      shares_[i].next.store(pieces * i / threads, std::memory_order_relaxed);
      shares_[i].end = pieces * (i + 1) / threads;
    }
  }

  /// Calls `body(begin, end)` for each piece that this thread gets, until none is left.
  void drain(int thread, const auto& body) {
    for (std::size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(thread + turn) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const std::int64_t i = share.next.fetch_add(1, std::memory_order_relaxed);
        if (i < share.end) body(i * piece_, std::min((i + 1) * piece_, size_));
      }
    }
  }

 private:
  struct alignas(64) Share {  // a cache line of its own
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  std::int64_t size_;
  std::int64_t piece_;
  std::vector<Share> shares_;
};

/// Calls `work(thread)` on `count` threads.
template <class Work>
void run_on(const Threads& threads, int count, const Work& work) {
  if (count == 1) return work(0);
  threads.run(
      count, [](const void* context, int thread) { (*static_cast<const Work*>(context))(thread); },
      &work);
}

/// `run_on` for our own kernels, which run with subnormal numbers flushed to 0.
void run_kernel_on(const Threads& threads, int count, const auto& work) {
  run_on(threads, count, [&](int thread) {
    const FlushSubnormals flush;
    work(thread);
  });
}

/// Calls one of our kernels, `body(i)`, for each i in `[0, size)` on `count` threads. With
/// `may_steal`, threads help with each other's shares. Short work is faster without: what a thread
/// takes over lies in another core's cache.
void for_each_on(const Threads& threads, int count, std::int64_t size, bool may_steal,
                 const auto& body) {
  if (count == 1 || !may_steal) {
    return run_kernel_on(threads, count, [&](int thread) {
      for (std::int64_t i = size * thread / count; i < size * (thread + 1) / count; ++i) body(i);
    });
  }
  WorkQueue queue(size, 1, count);
  run_kernel_on(threads, count, [&](int thread) {
    queue.drain(thread, [&](std::int64_t i, std::int64_t /*end*/) { body(i); });
  });
}

/// Calls `body(begin, end)` on pieces of `[0, size)`, none but the last shorter than `grain`. It
/// leaves the floating-point mode alone, so `body` may be the user's.
void share_out_in_own_mode(const Threads& threads, std::int64_t size, std::int64_t grain,
                           const auto& body) {
  const auto count =
      static_cast<int>(std::min<std::int64_t>(threads.count(), (size + grain - 1) / grain));
  if (count <= 1) {
    if (size > 0) body(std::int64_t{0}, size);
    return;
  }
  constexpr std::int64_t kPiecesPerThread = 32;
  WorkQueue queue(size, std::max(grain, size / (count * kPiecesPerThread)), count);
  run_on(threads, count, [&](int thread) { queue.drain(thread, body); });
}

/// `share_out_in_own_mode` for our own kernels, which run with subnormal numbers flushed to 0.
void share_out(const Threads& threads, std::int64_t size, std::int64_t grain, const auto& body) {
  share_out_in_own_mode(threads, size, grain, [&](std::int64_t begin, std::int64_t end) {
    const FlushSubnormals flush;
    body(begin, end);
  });
}

}  // namespace ampengine::kernels::cpu
