#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace ampengine {

/// Seconds on a monotonic clock. It waits for the current GPU before each reading. Calls out of
/// order throw `std::logic_error`.
class Timer {
 public:
  /// A running timer starts anew.
  void start();
  /// The time since `start`; the timer runs on.
  [[nodiscard]] double lap() const;
  double stop(bool keep_in_history = false);

  /// From the last `start` to its `stop`. Refused while running.
  [[nodiscard]] double get_elapsed_time() const;
  [[nodiscard]] bool has_history() const { return kept_ > 0; }
  [[nodiscard]] double get_history_sum() const { return sum_; }
  [[nodiscard]] double get_history_mean() const;
  void reset() { *this = {}; }

 private:
  std::optional<std::chrono::steady_clock::time_point> started_;
  double elapsed_ = 0;
  double sum_ = 0;
  std::int64_t kept_ = 0;
};

/// Timers by name. While it is off, `start`, `stop` and `reset` do nothing.
class MultiTimer {
 public:
  explicit MultiTimer(bool on = true) : on_(on) {}

  void start(const std::string& name);
  /// Returns 0 while off.
  double stop(const std::string& name, bool keep_in_history = false);
  /// Throws `std::invalid_argument` for a name that was never started.
  Timer& get_timer(const std::string& name);
  void reset(const std::string& name);
  void reset();

  [[nodiscard]] bool is_on() const { return on_; }
  void set_status(bool on) { on_ = on; }
  [[nodiscard]] auto begin() const { return timers_.begin(); }
  [[nodiscard]] auto end() const { return timers_.end(); }

 private:
  bool on_;
  std::map<std::string, Timer> timers_;
};

/// Starts a timer, and stops it into its history at the end of the scope.
class TimerScope {
 public:
  [[nodiscard]] explicit TimerScope(Timer& timer);
  [[nodiscard]] TimerScope(MultiTimer& timers, const std::string& name);
  ~TimerScope();
  TimerScope(const TimerScope&) = delete;
  TimerScope& operator=(const TimerScope&) = delete;

 private:
  Timer* timer_ = nullptr;
};

}  // namespace ampengine
