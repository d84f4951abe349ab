#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace ampengine::distributed {

/// What the launcher says about this process.
struct Launch {
  int rank = 0;
  int size = 1;
  /// Both 0 where it does not say.
  int local_rank = 0;
  int local_size = 1;
  std::string address = "127.0.0.1";
  std::uint16_t port = 29500;
  /// torchrun's agent hosts the store, and keeps it across restarts.
  bool launcher_hosts_store = false;
  std::string attempt;
};

using Environment = std::function<std::optional<std::string>(const char*)>;

/// Throws `std::invalid_argument` for a variable that is missing or out of range.
Launch read_launch(const Environment& environment);

}  // namespace ampengine::distributed
