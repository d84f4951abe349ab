// This file is compiled without the sanitizers. Its own atomics so order nothing for
// ThreadSanitizer, which hears only of the barriers that are announced to it.
#include "cuda/emulator/blocks.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] void __tsan_acquire(void* address);
extern "C" [[gnu::weak]] void __tsan_release(void* address);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace emulator {
namespace {

void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "CUDA emulator: %s\n", fault);
  std::abort();
}

/// Threads that are not waiting, the launching one included. At 0, none will ever go on.
std::atomic<int> running = 1;

/// A barrier. What belongs to one round is kept twice, as a thread may be a round ahead.
struct Meeting {
  void wait(int threads, bool orders_memory) {
    const int own_round = round;
    void* edge = &values[own_round % 2];
    orders_memory = orders_memory && __tsan_release != nullptr;
    if (orders_memory) __tsan_release(edge);
    if (++arrived == threads) {
      arrived = 0;
      running += threads - 1;
      ++round;
      syscall(SYS_futex, &round, FUTEX_WAKE_PRIVATE, INT32_MAX);
    } else {
      require(--running > 0, "some threads wait at a barrier or shuffle that others never reach");
      // `std::atomic::wait` spins and yields first, which with so many threads takes far longer.
      while (round == own_round) syscall(SYS_futex, &round, FUTEX_WAIT_PRIVATE, own_round, nullptr);
    }
    if (orders_memory) __tsan_acquire(edge);
  }

  std::atomic<int> arrived = 0;
  std::atomic<int> round = 0;
  std::atomic<unsigned> mask = 0;  ///< The lanes that meet here. 0: not in use yet.
  std::uint64_t values[2][kWarpSize] = {};
};

/// The threads for blocks of one size.
struct Team {
  static constexpr int kMasksInWarp = 64;

  Meeting launch, block_end, barrier;
  Meeting in_warps[1024 / kWarpSize][kMasksInWarp];
  dim3 grid, block;
  const std::function<void()>* kernel = nullptr;
  std::atomic<bool> has_shared_memory = false;
};

thread_local Team* own_team = nullptr;
thread_local unsigned own_number = 0;

dim3 place_of(unsigned number, dim3 size) {
  return {number % size.x, number / size.x % size.y, number / size.x / size.y};
}

[[noreturn]] void work(Team& team, unsigned worker, int threads) {
  own_team = &team;
  for (;;) {
    team.launch.wait(threads + 1, /*orders_memory=*/true);
    gridDim = team.grid;
    blockDim = team.block;
    for (unsigned block = team.grid.count(); block-- > 0;) {
      // Rotating shows a race between the same thread of two blocks.
      own_number = (worker + block) % team.block.count();
      threadIdx = place_of(own_number, team.block);
      blockIdx = place_of(block, team.grid);
      (*team.kernel)();
      team.block_end.wait(threads, team.has_shared_memory);
    }
    team.launch.wait(threads + 1, /*orders_memory=*/true);
  }
}

Meeting& meeting_of(unsigned mask) {
  require((mask >> lane() & 1U) != 0, "a thread is not in the mask that it gave");
  for (Meeting& meeting : own_team->in_warps[own_number / kWarpSize]) {
    unsigned found = 0;
    if (meeting.mask.compare_exchange_strong(found, mask) || found == mask) return meeting;
  }
  require(false, "a warp has used too many masks");
  std::abort();
}

}  // namespace

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  static std::map<int, Team*> teams;  // never destroyed: their threads wait for good
  const auto threads = static_cast<int>(block.count());
  Team*& team = teams[threads];
  if (team == nullptr) {
    team = new Team;
    running += threads;
    for (unsigned worker = 0; worker < block.count(); ++worker)
      std::thread(work, std::ref(*team), worker, threads).detach();
  }
  team->grid = grid;
  team->block = block;
  team->kernel = &kernel;
  team->has_shared_memory = false;
  team->launch.wait(threads + 1, /*orders_memory=*/true);  // the start
  team->launch.wait(threads + 1, /*orders_memory=*/true);  // the end
}

int lane() { return static_cast<int>(own_number % kWarpSize); }

void use_shared_memory() { own_team->has_shared_memory = true; }

void sync_block() {
  if (dropped_barrier == Barrier::kBlock) return;
  own_team->barrier.wait(static_cast<int>(blockDim.count()), /*orders_memory=*/true);
}

void sync_warp(unsigned mask) {
  if (dropped_barrier == Barrier::kWarp) return;
  meeting_of(mask).wait(std::popcount(mask), /*orders_memory=*/true);
}

std::uint64_t shuffle(unsigned mask, std::uint64_t value, int from) {
  require((mask >> from & 1U) != 0, "a shuffle reads a lane that is not in its mask");
  Meeting& meeting = meeting_of(mask);
  std::uint64_t* values = meeting.values[meeting.round % 2];
  values[lane()] = value;
  meeting.wait(std::popcount(mask), /*orders_memory=*/false);
  return values[from];
}

}  // namespace emulator
