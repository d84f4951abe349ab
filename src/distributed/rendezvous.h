// How ranks find each other: what the launcher says, and what c10d's store needs of the network.
#pragma once

#include <chrono>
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

bool is_loopback(const std::string& address);

/// A socket for the store to listen on. By itself, the store listens on every interface.
int listen_on_loopback(const std::string& address, std::uint16_t port);

/// Waits until the port takes a connection, and returns the address of this host's end of it.
/// Throws `std::runtime_error` with the last cause at the deadline.
std::string wait_for_port(const std::string& address, std::uint16_t port,
                          std::chrono::steady_clock::time_point deadline);

}  // namespace ampengine::distributed
