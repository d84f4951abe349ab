#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace ampengine::kernels::cpu {

/// The threads that kernels may use. The library passes LibTorch's, so there is one pool.
struct Threads {
  int (*count)();
  /// Calls `work(context)` `copies` times, side by side where it can, and waits for them.
  void (*run)(int copies, void (*work)(const void*), const void* context);
};

/// Calls `body(begin, end)` on pieces of `[0, size)`, none but the last shorter than `grain`.
/// Threads take the next piece as they come free, so uneven tensors or cores do not leave one idle.
template <class Body>
void share_out(const Threads& threads, std::int64_t size, std::int64_t grain, const Body& body) {
  const std::int64_t copies = std::min<std::int64_t>(threads.count(), (size + grain - 1) / grain);
  if (copies <= 1) {
    if (size > 0) body(std::int64_t{0}, size);
    return;
  }
  constexpr std::int64_t kPiecesPerThread = 32;
  const std::int64_t piece = std::max(grain, size / (copies * kPiecesPerThread));
  std::atomic<std::int64_t> next{0};
  const auto work = [&] {
    for (auto begin = next.fetch_add(piece); begin < size; begin = next.fetch_add(piece)) {
      body(begin, std::min(begin + piece, size));
    }
  };
  threads.run(
      static_cast<int>(copies),
      [](const void* context) { (*static_cast<decltype(work)*>(context))(); }, &work);
}

}  // namespace ampengine::kernels::cpu
