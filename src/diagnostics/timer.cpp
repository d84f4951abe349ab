#include "ampengine/diagnostics/timer.h"

#include "ampengine/diagnostics/devices.h"
#include "base/require.h"

namespace ampengine {

void Timer::start() {
  synchronize();
  started_ = std::chrono::steady_clock::now();
}

double Timer::lap() const {
  if (!started_)
    throw std::logic_error(
        "Timer: lap() or stop() was called while it is not running; call start() first");
  synchronize();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - *started_).count();
}

double Timer::stop(bool keep_in_history) {
  elapsed_ = lap();
  started_.reset();
  if (keep_in_history) {
    sum_ += elapsed_;
    ++kept_;
  }
  return elapsed_;
}

double Timer::get_elapsed_time() const {
  detail::require<std::logic_error>(
      !started_, "get_elapsed_time: the timer is running; call stop() first, or lap()");
  return elapsed_;
}

double Timer::get_history_mean() const {
  detail::require<std::logic_error>(
      has_history(), "get_history_mean: the history is empty; call stop(true) first");
  return sum_ / static_cast<double>(kept_);
}

void MultiTimer::start(const std::string& name) {
  if (on_) timers_[name].start();
}

double MultiTimer::stop(const std::string& name, bool keep_in_history) {
  return on_ ? get_timer(name).stop(keep_in_history) : 0;
}

Timer& MultiTimer::get_timer(const std::string& name) {
  detail::require(timers_.contains(name), "MultiTimer: there is no timer \"", name,
                  "\"; start it first, while on");
  return timers_.at(name);
}

void MultiTimer::reset(const std::string& name) {
  if (on_) get_timer(name).reset();
}

void MultiTimer::reset() {
  for (const auto& item : timers_) reset(item.first);
}

TimerScope::TimerScope(Timer& timer) : timer_(&timer) { timer.start(); }

TimerScope::TimerScope(MultiTimer& timers, const std::string& name) {
  timers.start(name);
  if (timers.is_on()) timer_ = &timers.get_timer(name);
}

TimerScope::~TimerScope() {
  try {
    if (timer_ != nullptr) timer_->stop(/*keep_in_history=*/true);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
                                     // It was stopped by hand, or the GPU's error will come again.
  }
}

}  // namespace ampengine
