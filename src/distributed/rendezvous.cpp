#include "distributed/rendezvous.h"

#include <c10/util/ScopeExit.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <memory>
#include <span>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "base/require.h"

namespace ampengine::distributed {
namespace {

using detail::require;

struct Names {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

/// torchrun comes first, since it may itself run under srun or mpirun.
constexpr std::array<Names, 4> kLaunchers = {
    {{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
     {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
      "OMPI_COMM_WORLD_LOCAL_SIZE"},
     {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
     {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""}}};

int number(const Environment& environment, const char* name, int least, int most) {
  const std::string text = environment(name).value_or("");
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(
      error == std::errc() && end == text.data() + text.size() && value >= least && value <= most,
      "init_distributed: ", name, " is \"", text, "\"; it must be a number from ", least, " to ",
      most);
  return value;
}

/// "a3-b07" from "a[3-5,9]-b[07-08],c".
std::string first_host(const std::string& list) {
  std::string host;
  for (std::size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    host += list.substr(i + 1, list.find_first_of("-,]", i) - i - 1);
    i = std::min(list.find(']', i), list.size());
  }
  return host;
}

/// Job scripts often export one of RANK and WORLD_SIZE, and leave the other to the launcher.
std::optional<Names> find_launcher(const Environment& environment) {
  const bool exported = environment("WORLD_SIZE").has_value();
  if (environment("RANK") && exported) return kLaunchers[0];
  for (const Names& names : std::span(kLaunchers).subspan(1)) {
    const std::optional<std::string> size = environment(names.size);
    if (!size) continue;
    require(!exported || size == environment("WORLD_SIZE"), "init_distributed: WORLD_SIZE is \"",
            environment("WORLD_SIZE").value_or(""), "\" and ", names.size, " \"", size.value_or(""),
            "\"; make them agree, or set RANK too");
    Names chosen = names;
    if (environment("RANK")) chosen.rank = "RANK";
    return chosen;
  }
  for (Names names : kLaunchers) {
    names.size = "WORLD_SIZE";
    if (exported && environment(names.rank)) return names;
  }
  if (exported || environment("RANK")) return kLaunchers[0];  // which names the missing one
  // A batch script has these two as well, though it is one process.
  if (environment("SLURM_PROCID") && environment("SLURM_NTASKS") && environment("MASTER_ADDR")) {
    return Names{"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""};
  }
  return std::nullopt;
}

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

Launch read_launch(const Environment& environment) {
  Launch launch;
  const std::optional<Names> names = find_launcher(environment);
  if (!names) return launch;
  launch.size = number(environment, names->size, 1, 1 << 20);
  if (launch.size > 1 || environment(names->rank))
    launch.rank = number(environment, names->rank, 0, launch.size - 1);
  if (launch.size == 1) return launch;
  launch.local_size = 0;
  if (environment(names->local_rank) && environment(names->local_size)) {
    launch.local_size = number(environment, names->local_size, 1, launch.size);
    launch.local_rank = number(environment, names->local_rank, 0, launch.local_size - 1);
  }

  const std::optional<std::string> nodes = environment("SLURM_STEP_NODELIST");
  if (const auto address = environment("MASTER_ADDR")) {
    launch.address = *address;
  } else if (launch.local_size != launch.size) {
    require(nodes.has_value(),
            "init_distributed: MASTER_ADDR is not set; set it to the address of rank 0's host");
    launch.address = first_host(nodes.value_or(""));
  }
  if (environment("MASTER_PORT")) {
    launch.port = static_cast<std::uint16_t>(number(environment, "MASTER_PORT", 1, UINT16_MAX));
  } else if (environment("SLURM_JOB_ID")) {  // jobs that share a host must not share a port
    launch.port = static_cast<std::uint16_t>(
        20000 + number(environment, "SLURM_JOB_ID", 0, INT32_MAX) % 10000);
  }
  launch.launcher_hosts_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  launch.attempt = environment("TORCHELASTIC_RESTART_COUNT").value_or("0");
  return launch;
}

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
