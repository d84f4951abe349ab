#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>

namespace ampengine::detail {

/// The least of the host's memory and the limits of this process's cgroup, v1 or v2, and its
/// parents. `root` holds proc/ and sys/.
std::int64_t host_memory_limit(const std::filesystem::path& root = "/");
std::int64_t resident_bytes();

/// Set by `init_distributed`.
std::atomic<int>& ranks_on_host();

/// Such as "64.0 MiB".
std::string in_units(double bytes);

}  // namespace ampengine::detail
