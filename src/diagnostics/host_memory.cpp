#include "diagnostics/host_memory.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "ampengine/diagnostics/memory.h"
#include "base/require.h"

namespace ampengine::detail {
namespace {

namespace fs = std::filesystem;

/// From a line such as "MemTotal: 123 kB".
std::int64_t bytes_after(const fs::path& file, const std::string& key) {
  std::ifstream stream(file);
  std::string word;
  while (stream >> word && word != key) {
  }
  std::int64_t kibibytes = 0;
  require<std::runtime_error>(static_cast<bool>(stream >> kibibytes), "ampengine: cannot read ",
                              key, " in ", file, "; is /proc mounted?");
  return kibibytes * 1024;
}

/// The lowest limit along a cgroup's path. A container often has only the root of that path.
std::int64_t least_limit(fs::path folder, const fs::path& group, const char* file) {
  std::int64_t least = INT64_MAX;
  const auto look = [&] {
    if (std::int64_t limit = 0; std::ifstream(folder / file) >> limit)
      least = std::min(least, limit);  // reading fails for "max", which means no limit
  };
  look();
  for (const fs::path& part : group.relative_path()) {
    folder /= part;
    look();
  }
  return least;
}

}  // namespace

std::int64_t host_memory_limit(const fs::path& root) {
  std::int64_t limit = bytes_after(root / "proc/meminfo", "MemTotal:");
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string group;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, group)) {
    if (controllers.empty()) {
      limit = std::min(limit, least_limit(root / "sys/fs/cgroup", group, "memory.max"));
    } else if (controllers.insert(0, ",").append(",").find(",memory,") != std::string::npos) {
      limit = std::min(limit,
                       least_limit(root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
    }
  }
  return limit;
}

std::int64_t resident_bytes() { return bytes_after("/proc/self/status", "VmRSS:"); }

std::atomic<int>& ranks_on_host() {
  static std::atomic<int> ranks = 1;
  return ranks;
}

std::string in_units(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return joined(std::fixed, std::setprecision(unit == 0 ? 0 : 1), bytes, " ", kUnits.at(unit));
}

}  // namespace ampengine::detail

namespace ampengine {

bool keep_freed_memory() {
#ifdef __GLIBC__
  constexpr int kLargestThreshold = 32 << 20;
  constexpr int kNeverTrim = -1;
  return mallopt(M_MMAP_THRESHOLD, kLargestThreshold) != 0 &&
         mallopt(M_TRIM_THRESHOLD, kNeverTrim) != 0;
#else
  return false;
#endif
}

bool return_freed_memory() {
#ifdef __GLIBC__
  constexpr int kSmallestMapped = 128 << 10;
  return mallopt(M_MMAP_THRESHOLD, kSmallestMapped) != 0 &&
         mallopt(M_TRIM_THRESHOLD, kSmallestMapped) != 0;
#else
  return false;
#endif
}

}  // namespace ampengine
