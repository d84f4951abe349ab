// The little that c10d's store and Gloo need to be told about the network.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace ampengine::distributed {

bool is_loopback(const std::string& address);

/// A socket for the store to listen on. By itself, the store listens on every interface.
int listen_on_loopback(const std::string& address, std::uint16_t port);

/// Waits until the port takes a connection, and returns the address of this host's end of it.
/// Throws `std::runtime_error` with the last cause at the deadline.
std::string wait_for_port(const std::string& address, std::uint16_t port,
                          std::chrono::steady_clock::time_point deadline);

}  // namespace ampengine::distributed
