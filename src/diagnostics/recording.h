// What a `Profiler` collects, from any thread.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "ampengine/diagnostics/profiler.h"

namespace ampengine::detail {

struct Recording {
  /// The running profiler's, or null.
  static std::shared_ptr<Recording> current();

  std::mutex mutex;
  Profile profile;
  /// The phases' peaks in the CPU's memory; `profile` has those of the current device.
  std::map<std::string, std::int64_t> cpu_peaks;
};

/// Counts a collective that starts now. The result, empty without a profiler, is to be called when
/// it ends.
std::function<void()> record_collective(const char* name, double volume);

}  // namespace ampengine::detail
