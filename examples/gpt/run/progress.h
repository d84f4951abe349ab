// Progress bars on standard output.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "ampengine/lm/base/progress.h"

namespace gpt {

/// Off a terminal, plain lines take the place of a bar.
inline constexpr double kSecondsBetweenLines = 5;

/// `text` after a bar that fills the rest of the terminal's line.
std::string with_bar(const std::string& text, double share_done);
std::string clock_time(double seconds);

/// Shows how many bytes of a long job are done. A short job shows nothing.
class Progress {
 public:
  /// With an empty `title` it is silent.
  explicit Progress(std::string title);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// It must not outlive this object.
  ampengine::lm::OnProgress callback() { return std::bind_front(&Progress::show, this); }

 private:
  void show(std::uint64_t done, std::uint64_t total);

  std::string title_;
  bool bar_open_ = false;
  std::chrono::steady_clock::time_point last_shown_ = std::chrono::steady_clock::now();
};

}  // namespace gpt
