#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "ampengine/base/logging.h"

namespace ampengine {

/// With D x P x T ranks, rank = d P T + p T + t. A group is the ranks that differ only in d (DATA),
/// p (PIPELINE), t (TENSOR), or p and t (MODEL).
enum class ParallelMode : std::uint8_t { GLOBAL, DATA, MODEL, PIPELINE, TENSOR };

struct DistributedOptions {
  /// How long a rank waits for the others, at the start and in each collective call.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  int pipeline_size = 1;
  int tensor_size = 1;
};

/// Joins the processes that `torchrun --no-python`, `mpirun` or `srun` started, and makes this
/// host's n-th GPU the current device of its n-th rank. Call it once, before `initialize`. Without
/// a launcher, as before the call, the process is rank 0 of 1.
void init_distributed(const DistributedOptions& options = {});

/// This process's place in its group, and the group's size.
int get_rank(ParallelMode mode = ParallelMode::GLOBAL);
int get_world_size(ParallelMode mode = ParallelMode::GLOBAL);
/// This process's rank, and the number of ranks, counting only those on this host.
int get_local_rank();
int get_local_world_size();

/// On global rank 0, gives `message` to `logger` as kInfo or, without one, prints it as a line.
void print_rank_0(const std::string& message, const Logger& logger = nullptr);

}  // namespace ampengine
