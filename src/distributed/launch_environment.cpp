#include "distributed/launch_environment.h"

#include <array>
#include <charconv>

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

std::optional<Names> find_launcher(const Environment& environment) {
  if (environment("RANK")) return kLaunchers[0];
  for (const Names& names : kLaunchers) {
    if (environment(names.size)) return names;
  }
  // A batch script has these two as well, though it is one process.
  if (environment("SLURM_PROCID") && environment("SLURM_NTASKS") && environment("MASTER_ADDR")) {
    return Names{"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""};
  }
  return std::nullopt;
}

}  // namespace

Launch read_launch(const Environment& environment) {
  Launch launch;
  const std::optional<Names> names = find_launcher(environment);
  if (!names) return launch;
  launch.size = number(environment, names->size, 1, 1 << 20);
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

}  // namespace ampengine::distributed
