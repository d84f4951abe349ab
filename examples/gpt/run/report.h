#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>

namespace gpt {

/// Of one step.
struct Phases {
  double forward_ms = 0;
  double backward_ms = 0;
  double update_ms = 0;
  std::int64_t memory_bytes = 0;  ///< In use after the forward.
};

struct Metrics {
  std::int64_t step = 0;  ///< Steps done.
  double loss = 0;
  double step_ms = 0;  ///< The mean since the last line, without evaluation.
  double tokens_per_s = 0;
  double lr = 0;
  double scale = 1;
  double grad_norm = 0;
  std::int64_t skipped = 0;  ///< Steps so far.
  Phases phases = {};
  std::optional<double> val_loss = std::nullopt;
};

/// Writes `metrics.jsonl`, and shows a progress bar or, off a terminal, plain lines.
class Report {
 public:
  /// Keeps the file's lines up to `steps_done`. Throws if it cannot be written.
  Report(const std::filesystem::path& folder, std::int64_t steps_done, std::int64_t total_steps);
  ~Report();
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;

  void add(const Metrics& metrics);

 private:
  void write(const Metrics& metrics);
  void show(const Metrics& metrics);

  std::filesystem::path path_;
  std::ofstream file_;
  std::int64_t first_step_;
  std::int64_t total_steps_;
  bool on_terminal_;
  bool bar_open_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double last_shown_s_ = -1e9;
};

}  // namespace gpt
