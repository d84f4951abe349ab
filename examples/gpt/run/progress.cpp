#include "run/progress.h"

#include <spdlog/fmt/fmt.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

namespace gpt {
namespace {

int terminal_width() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string with_bar(const std::string& text, double share_done) {
  const auto width = static_cast<std::size_t>(terminal_width() - 1);  // a longer line would wrap
  if (text.size() + 8 > width) return text.substr(0, width);
  const std::size_t cells = std::min<std::size_t>(30, width - text.size() - 3);
  const auto done = static_cast<std::size_t>(share_done * static_cast<double>(cells));
  return "[" + std::string(done, '#') + std::string(cells - done, '.') + "] " + text;
}

std::string clock_time(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds);
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

Progress::Progress(std::string title) : title_(std::move(title)) {}

Progress::~Progress() {
  if (bar_open_) std::cout << "\r\x1b[K" << std::flush;
}

void Progress::show(std::uint64_t done, std::uint64_t total) {
  constexpr double kSecondsBetweenBars = 0.1;
  static const bool on_terminal = isatty(STDOUT_FILENO) != 0;
  const auto now = std::chrono::steady_clock::now();
  const double waited = std::chrono::duration<double>(now - last_shown_).count();
  if (title_.empty() || waited < (on_terminal ? kSecondsBetweenBars : kSecondsBetweenLines)) return;
  last_shown_ = now;
  total = std::max({total, done, std::uint64_t{1}});
  const std::string text =
      fmt::format("{} {} of {} MB", title_, done / 1'000'000, total / 1'000'000);
  bar_open_ = on_terminal;
  const double share = static_cast<double>(done) / static_cast<double>(total);
  std::cout << (on_terminal ? "\r\x1b[K" + with_bar(text, share) : text + '\n') << std::flush;
}

}  // namespace gpt
