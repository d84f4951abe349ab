#include "ampengine/distributed/ranks.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/env.h>
#include <torch/cuda.h>

#include <algorithm>
#include <iostream>

#include "base/log.h"
#include "diagnostics/host_memory.h"
#include "distributed/world.h"

namespace ampengine {

using distributed::World;

void init_distributed(const DistributedOptions& options) {
  const auto environment = [](const char* name) {
    std::optional<std::string> value = c10::utils::get_env(name);
    return value == "" ? std::nullopt : value;
  };
  World::get().start(distributed::read_launch(environment), options);
  if (get_world_size() == 1) return;
  detail::set_log_rank(get_rank());
  detail::ranks_on_host() = get_local_world_size();
  if (torch::cuda::is_available()) {
    const auto index =
        static_cast<c10::DeviceIndex>(get_local_rank() % torch::cuda::device_count());
    c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice({c10::kCUDA, index});
  }
}

int get_rank(ParallelMode mode) {
  const distributed::Ranks ranks = World::get().ranks(mode);
  return static_cast<int>(std::ranges::find(ranks, World::get().launch().rank) - ranks.begin());
}

int get_world_size(ParallelMode mode) { return static_cast<int>(World::get().ranks(mode).size()); }
int get_local_rank() { return World::get().launch().local_rank; }
int get_local_world_size() { return World::get().launch().local_size; }

void print_rank_0(const std::string& message, const Logger& logger) {
  if (get_rank() != 0) return;
  if (logger) return logger(LogLevel::kInfo, message);
  std::cout << message + '\n' << std::flush;
}

}  // namespace ampengine
