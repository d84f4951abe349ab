#pragma once

#include <csignal>
#include <initializer_list>

namespace gpt {

/// Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, while it lives. A second Ctrl-C ends
/// the process at once.
class StopSignal {
 public:
  StopSignal() {
    struct sigaction action{};
    action.sa_handler = [](int number) { received_ = number; };
    action.sa_flags = SA_RESTART;
    sigaction(SIGTERM, &action, nullptr);
    sigaction(SIGHUP, nullptr, &on_hangup_);
    if (on_hangup_.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);  // as under nohup
    action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
    sigaction(SIGINT, &action, nullptr);
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends the reader of a pipe
  }
  ~StopSignal() {
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_DFL);
    sigaction(SIGHUP, &on_hangup_, nullptr);
  }
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;

  /// The signal's number, or 0.
  [[nodiscard]] static int received() { return received_; }

 private:
  struct sigaction on_hangup_{};
  static inline volatile std::sig_atomic_t received_ = 0;
};

}  // namespace gpt
