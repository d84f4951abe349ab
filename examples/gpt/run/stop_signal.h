#pragma once

#include <csignal>
#include <initializer_list>

namespace gpt {

/// Turns Ctrl-C and SIGTERM into a request to stop, while it lives. A second Ctrl-C ends the
/// process at once.
class StopSignal {
 public:
  StopSignal() {
    struct sigaction action{};
    action.sa_handler = [](int number) { received_ = number; };
    action.sa_flags = SA_RESTART;
    sigaction(SIGTERM, &action, nullptr);
    action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
    sigaction(SIGINT, &action, nullptr);
    std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends the reader of a pipe
  }
  ~StopSignal() {
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_DFL);
  }
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;

  /// The signal's number, or 0.
  [[nodiscard]] static int received() { return received_; }

 private:
  static inline volatile std::sig_atomic_t received_ = 0;
};

}  // namespace gpt
