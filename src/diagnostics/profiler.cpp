#include "ampengine/diagnostics/profiler.h"

#include <ATen/record_function.h>
#include <c10/util/env.h>
#include <c10/util/tempfile.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <iomanip>

#include "ampengine/diagnostics/memory_monitor.h"
#include "ampengine/diagnostics/timer.h"
#include "base/log.h"
#include "base/require.h"
#include "diagnostics/host_memory.h"
#include "diagnostics/recording.h"

namespace ampengine {
namespace {

namespace kineto = torch::autograd::profiler;
using detail::Recording;

struct Running {
  std::atomic<bool> on = false;  ///< All that is read while there is no profiler.
  std::mutex mutex;
  std::shared_ptr<Recording> recording;

  static Running& get() {
    static auto* running = new Running;  // never destroyed: a global's destructor may step
    return *running;
  }
  void set(std::shared_ptr<Recording> next) {
    const std::scoped_lock lock(mutex);
    recording = std::move(next);
    on = recording != nullptr;
  }
};

/// LibTorch writes names into the trace's JSON without escaping them.
std::string safe_in_trace(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; }, '_');
  return name;
}

void add_row(std::string& table, const std::string& name, const std::array<std::string, 4>& cells) {
  table += detail::joined(table.empty() ? "" : "\n", std::left, std::setw(20), name, std::right);
  for (const std::string& cell : cells)
    table += cell.empty() ? "" : detail::joined(std::setw(14), cell);
}

std::string in_ms(double seconds) {
  return detail::joined(std::fixed, std::setprecision(2), seconds * 1000);
}

}  // namespace

std::shared_ptr<Recording> Recording::current() {
  Running& running = Running::get();
  if (!running.on) return nullptr;
  const std::scoped_lock lock(running.mutex);
  return running.recording;
}

std::function<void()> detail::record_collective(const char* name, double volume) {
  const std::shared_ptr<Recording> recording = Recording::current();
  if (!recording) return nullptr;
  const std::scoped_lock lock(recording->mutex);
  TransferProfile& sum = recording->profile.collectives[name];
  ++sum.count;
  sum.bytes += volume;
  return [recording, &sum, start = std::chrono::steady_clock::now()] {
    const std::scoped_lock later(recording->mutex);
    sum.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
}

std::string Profile::table() const {
  std::string text;
  add_row(text, "phase", {"count", "ms", "peak memory"});
  for (const auto& [name, phase] : phases) {
    add_row(text, name,
            {std::to_string(phase.count), in_ms(phase.seconds),
             detail::in_units(static_cast<double>(phase.peak_bytes))});
  }
  for (const auto& [title, transfers] :
       {std::pair("collective", &collectives), std::pair("copy", &copies)}) {
    if (!transfers->empty()) add_row(text, title, {"count", "ms", "volume", "bandwidth"});
    for (const auto& [name, sum] : *transfers) {
      add_row(text, name,
              {std::to_string(sum.count), in_ms(sum.seconds), detail::in_units(sum.bytes),
               detail::in_units(sum.bytes_per_second()) + "/s"});
    }
  }
  return text;
}

struct Profiler::State {
  ProfilerOptions options;
  std::shared_ptr<Recording> recording = std::make_shared<Recording>();
  bool on_gpu = get_current_device().is_cuda();
  std::optional<c10::TempFile> scratch =
      std::nullopt;  ///< Holds a trace that is needed only for the copies.
};

Profiler::Profiler(const ProfilerOptions& options)
    : state_(std::make_unique<State>(State{.options = options})) {
  detail::require<std::logic_error>(
      !Recording::current() && !torch::profiler::impl::profilerEnabled(),
      "Profiler: another profiler is running; finish it first");
  std::filesystem::path& trace = state_->options.trace;
  if (trace.empty() && state_->on_gpu)
    trace = state_->scratch.emplace(c10::make_tempfile("ampengine-trace-")).name;
  if (!trace.empty()) {
    // Check the path now: LibTorch would open it only at the end, and fail silently.
    detail::require<std::runtime_error>(std::ofstream(trace, std::ios::app).is_open(),
                                        "Profiler: cannot write ", trace,
                                        "; its folder must exist");
    using torch::profiler::impl::ActivityType;
    const torch::profiler::impl::ProfilerConfig config(
        torch::profiler::impl::ProfilerState::KINETO);
    std::set<ActivityType> activities = {ActivityType::CPU};
    if (state_->on_gpu) activities.insert(ActivityType::CUDA);
    // Without a GPU, Kineto (LibTorch's profiler) logs an error when it starts.
    if (!state_->on_gpu) c10::utils::set_env("KINETO_LOG_LEVEL", "6", /*overwrite=*/false);
    kineto::prepareProfiler(config, activities);
    kineto::enableProfiler(config, activities);
  }
  Running::get().set(state_->recording);
}

Profiler::~Profiler() {
  try {
    if (state_) finish();
  } catch (const std::exception& error) {
    detail::log(LogLevel::kError, error.what());
  }
}

Profile Profiler::finish() {
  detail::require<std::logic_error>(state_ != nullptr, "Profiler: finish() was already called");
  const std::unique_ptr<State> state = std::move(state_);
  Running::get().set(nullptr);
  std::unique_lock lock(state->recording->mutex);
  Profile profile = state->recording->profile;
  // A host may have a GPU and train on its CPU.
  if (std::ranges::all_of(profile.phases,
                          [](const auto& item) { return item.second.peak_bytes == 0; })) {
    for (const auto& [name, peak] : state->recording->cpu_peaks)
      profile.phases[name].peak_bytes = peak;
  }
  lock.unlock();
  if (const std::filesystem::path& trace = state->options.trace; !trace.empty()) {
    synchronize();
    kineto::disableProfiler()->save(trace.string());
    std::ifstream written(trace);
    detail::require<std::runtime_error>(written.peek() != EOF,
                                        "Profiler: LibTorch wrote no trace to ", trace);
    if (state->on_gpu) profile.copies = detail::copies_in_trace(written);
  }
  state->options.logger ? state->options.logger(LogLevel::kInfo, profile.table())
                        : detail::announce(profile.table());
  return profile;
}

struct ProfileScope::State {
  std::string name;
  std::shared_ptr<Recording> recording;
  MemoryMonitor monitor;
  MemoryMonitor cpu_monitor{c10::kCPU};
  Timer timer;
  at::RecordFunction marker{at::RecordScope::USER_SCOPE};
};

ProfileScope::ProfileScope(std::string_view name) {
  std::shared_ptr<Recording> recording = Recording::current();
  if (!recording) return;
  state_ = std::make_unique<State>();
  state_->name = name;
  state_->recording = std::move(recording);
  state_->monitor.start();
  state_->cpu_monitor.start();
  state_->timer.start();
  if (state_->marker.isActive()) state_->marker.before(safe_in_trace(state_->name));
}

ProfileScope::~ProfileScope() {
  if (!state_) return;
  try {
    const double seconds = state_->timer.stop();
    const std::int64_t peak = state_->monitor.finish();
    const std::int64_t cpu_peak = state_->cpu_monitor.finish();
    const std::scoped_lock lock(state_->recording->mutex);
    std::int64_t& largest_on_cpu = state_->recording->cpu_peaks[state_->name];
    largest_on_cpu = std::max(largest_on_cpu, cpu_peak);
    PhaseProfile& phase = state_->recording->profile.phases[state_->name];
    phase = {.count = phase.count + 1,
             .seconds = phase.seconds + seconds,
             .peak_bytes = std::max(phase.peak_bytes, peak)};
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
                                     // A later CUDA call reports the error again.
  }
}

}  // namespace ampengine
