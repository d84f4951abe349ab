// Runs a CUDA grid on threads of the host: one block at a time, the last first.
//
// ThreadSanitizer sees only the order that CUDA promises: a barrier orders memory, and a shuffle
// does not. Races between blocks go unseen in a kernel with barriers or shared memory, since the
// next block takes those over.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace emulator {

inline constexpr int kWarpSize = 32;

// NOLINTBEGIN(readability-identifier-naming,google-explicit-constructor): as CUDA has them
struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) noexcept : x(x), y(y), z(z) {}
  [[nodiscard]] unsigned count() const { return x * y * z; }
  unsigned x, y, z;
};
// NOLINTEND(readability-identifier-naming,google-explicit-constructor)

inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

/// For tests of the launching code.
inline std::vector<void*> streams_of_launches;

/// For showing that a missing barrier is found: the kernels' barriers of this kind do nothing.
enum class Barrier : std::uint8_t { kNone, kBlock, kWarp };
inline Barrier dropped_barrier = Barrier::kNone;

/// Ends the process with a message if threads wait for one that does not come.
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);

// These are called by a kernel's threads.
int lane();
void use_shared_memory();
void sync_block();
void sync_warp(unsigned mask);
/// The value that lane `from` gave. Every lane in `mask` must call it.
std::uint64_t shuffle(unsigned mask, std::uint64_t value, int from);

}  // namespace emulator
