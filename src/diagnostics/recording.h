// What a `Profiler` collects, from any thread.
#pragma once

#include <functional>
#include <iosfwd>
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

/// The host-device copies in a trace from LibTorch's profiler, whose events in memory lack the
/// sizes.
std::map<std::string, TransferProfile> copies_in_trace(std::istream& trace);

}  // namespace ampengine::detail
