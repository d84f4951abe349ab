#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "ampengine/base/logging.h"

namespace ampengine {

struct PhaseProfile {
  std::int64_t count = 0;
  double seconds = 0;
  /// The largest of its runs' peaks, as `MemoryMonitor` has them: on the current GPU or, if no
  /// phase allocated there, on the CPU.
  std::int64_t peak_bytes = 0;
};

struct TransferProfile {
  std::int64_t count = 0;
  double seconds = 0;
  double bytes = 0;  ///< For a collective, its volume: what each rank must send.

  [[nodiscard]] double bytes_per_second() const { return seconds > 0 ? bytes / seconds : 0; }
};

struct Profile {
  /// "forward", "backward", "unscale", "step", and each `ProfileScope`.
  std::map<std::string, PhaseProfile> phases = {};
  /// "all_reduce", "all_gather", "reduce_scatter", "broadcast" and "reduce".
  std::map<std::string, TransferProfile> collectives = {};
  /// "host to device" and "device to host".
  std::map<std::string, TransferProfile> copies = {};

  [[nodiscard]] std::string table() const;
};

struct ProfilerOptions {
  /// Where to write a trace of every operator, which Perfetto opens. Empty: nowhere.
  std::filesystem::path trace = {};
  /// Receives the table of results. If empty, the library's logger does.
  Logger logger = nullptr;
};

/// Profiles time, memory, communication and host-device copies until `finish` or the end of its
/// scope, on the thread that made it. There can be one at a time.
class Profiler {
 public:
  [[nodiscard]] explicit Profiler(const ProfilerOptions& options = {});
  ~Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  /// Logs the table and writes the trace.
  Profile finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Names a phase for a `Profiler`, which then waits for the GPU at both its ends. Without a
/// profiler it does nothing.
class ProfileScope {
 public:
  [[nodiscard]] explicit ProfileScope(std::string_view name);
  ~ProfileScope();
  ProfileScope(const ProfileScope&) = delete;
  ProfileScope& operator=(const ProfileScope&) = delete;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ampengine
