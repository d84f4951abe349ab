#include "distributed/sockets.h"

#include <c10/util/ScopeExit.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace ampengine::distributed {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;
using Clock = std::chrono::steady_clock;

Addresses resolve(const std::string& address, std::uint16_t port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0) throw std::runtime_error(gai_strerror(status));
  return {found, freeaddrinfo};
}

std::string connect_once(const std::string& address, std::uint16_t port, Clock::duration patience) {
  const Addresses addresses = resolve(address, port);
  int cause = 0;
  for (const addrinfo* to = addresses.get(); to != nullptr; to = to->ai_next) {
    const int probe = socket(to->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const auto close_probe = c10::make_scope_exit([&] { close(probe); });
    const auto micros =
        std::clamp<std::int64_t>(patience / std::chrono::microseconds(1), 10'000, 5'000'000);
    const timeval limit{.tv_sec = micros / 1'000'000, .tv_usec = micros % 1'000'000};
    setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
    sockaddr_storage own{};
    socklen_t size = sizeof(own);
    std::array<char, NI_MAXHOST> name{};
    if (connect(probe, to->ai_addr, to->ai_addrlen) == 0 &&
        getsockname(probe, reinterpret_cast<sockaddr*>(&own), &size) == 0 &&
        getnameinfo(reinterpret_cast<sockaddr*>(&own), size, name.data(), name.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      return name.data();
    }
    cause = errno == EINPROGRESS ? ETIMEDOUT : errno;
  }
  throw std::runtime_error(std::generic_category().message(cause));
}

}  // namespace

bool is_loopback(const std::string& address) {
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

int listen_on_loopback(const std::string& address, std::uint16_t port) {
  const Addresses at = resolve(address == "localhost" ? "127.0.0.1" : address, port);
  const int listener = socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (bind(listener, at->ai_addr, at->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0)
    return listener;
  const int cause = errno;
  close(listener);
  throw std::runtime_error(std::generic_category().message(cause));
}

std::string wait_for_port(const std::string& address, std::uint16_t port,
                          Clock::time_point deadline) {
  while (true) {
    try {
      return connect_once(address, port, deadline - Clock::now());
    } catch (const std::runtime_error&) {
      if (Clock::now() >= deadline) throw;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace ampengine::distributed
