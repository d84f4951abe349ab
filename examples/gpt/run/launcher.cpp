#include "run/launcher.h"

#include <netinet/in.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "run/stop_signal.h"

namespace gpt {
namespace {

using Clock = std::chrono::steady_clock;

/// After a rank has failed, the others get this long to say why and end by themselves.
constexpr auto kGrace = std::chrono::seconds(15);

void check(bool fine, const char* doing) {
  if (!fine) throw std::system_error(errno, std::generic_category(), doing);
}

int free_port() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof(address);
  auto* any = reinterpret_cast<sockaddr*>(&address);
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  check(bind(probe, any, size) == 0 && getsockname(probe, any, &size) == 0,
        "cannot find a free port");
  close(probe);
  return ntohs(address.sin_port);
}

void set(const char* name, int value, bool replace = true) {
  setenv(name, std::to_string(value).c_str(), replace ? 1 : 0);
}

pid_t start_rank(int rank, char* const* argv) {
  set("RANK", rank);
  set("LOCAL_RANK", rank);
  const pid_t launcher = getpid();
  const pid_t child = fork();
  check(child >= 0, "cannot start a rank");
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == launcher) execv("/proc/self/exe", argv);
  _exit(1);
}

}  // namespace

bool is_rank() {
  // Containers and job scripts often describe a single process as rank 0 of 1.
  const auto one_of_several = [](const char* rank, const char* size) {
    const char* count = std::getenv(size);
    return std::getenv(rank) != nullptr && count != nullptr && std::string(count) != "1";
  };
  return one_of_several("RANK", "WORLD_SIZE") ||
         one_of_several("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") ||
         one_of_several("PMI_RANK", "PMI_SIZE");
}

int launch_ranks(int count, char* const* argv) {
  cpu_set_t cores;
  check(sched_getaffinity(0, sizeof(cores), &cores) == 0, "cannot count the cores");
  set("OMP_NUM_THREADS", std::max(1, CPU_COUNT(&cores) / count), /*replace=*/false);
  set("WORLD_SIZE", count);
  set("LOCAL_WORLD_SIZE", count);
  set("MASTER_PORT", free_port());
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  unsetenv("TORCHELASTIC_USE_AGENT_STORE");  // rank 0 hosts the store, even under torchrun

  const StopSignal stop_signal;
  std::vector<pid_t> ranks;
  ranks.reserve(static_cast<std::size_t>(count));
  for (int rank = 0; rank < count; ++rank) ranks.push_back(start_rank(rank, argv));
  std::vector<pid_t> running = ranks;
  int result = 0;
  bool told = false;
  Clock::time_point deadline = Clock::time_point::max();
  while (!running.empty()) {
    // Ctrl-C has reached the ranks too, and a second one would end them unsaved.
    const int signal = Clock::now() > deadline                ? SIGKILL
                       : StopSignal::received() != 0 && !told ? SIGTERM
                                                              : 0;
    told = told || signal != 0;
    for (const pid_t rank : running) kill(rank, signal);
    int status = 0;
    const pid_t ended = waitpid(-1, &status, WNOHANG);
    check(ended >= 0, "cannot wait for the ranks");
    if (ended == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    if (std::erase(running, ended) == 0 || status == 0 || result != 0) continue;
    result = WIFSIGNALED(status) ? 1 : WEXITSTATUS(status);
    if (WIFSIGNALED(status))
      std::cerr << "gpt: rank " << std::ranges::find(ranks, ended) - ranks.begin()
                << " was ended by signal " << WTERMSIG(status) << '\n';
    if (result == 1) deadline = Clock::now() + kGrace;
  }
  return result != 0 && StopSignal::received() != 0 ? 128 + StopSignal::received() : result;
}

}  // namespace gpt
