#include "run/report.h"

#include <nlohmann/json.hpp>
#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iostream>
#include <system_error>

#include "base/text.h"
#include "run/lm_name.h"
#include "run/progress.h"

namespace gpt {
namespace {

/// A killed run may have logged steps past its checkpoint, and half a line.
std::string lines_up_to(const std::filesystem::path& file, std::int64_t step) {
  std::ifstream stream(file);
  std::string kept;
  for (std::string line; std::getline(stream, line);) {
    const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (json.contains("step") && json["step"] <= step) kept += line + '\n';
  }
  return kept;
}

}  // namespace

Report::Report(const std::filesystem::path& folder, std::int64_t steps_done,
               std::int64_t total_steps)
    : path_(folder / "metrics.jsonl"),
      first_step_(steps_done),
      total_steps_(total_steps),
      on_terminal_(isatty(STDOUT_FILENO) != 0) {
  lm::write_bytes(path_, lines_up_to(path_, steps_done));
  file_.open(path_, std::ios::app);
}

Report::~Report() {
  if (bar_open_) std::cout << '\n';
}

void Report::add(const Metrics& metrics) {
  write(metrics);
  show(metrics);
}

void Report::write(const Metrics& metrics) {
  nlohmann::ordered_json line = {{"step", metrics.step},
                                 {"loss", metrics.loss},
                                 {"step_ms", metrics.step_ms},
                                 {"tokens_per_s", metrics.tokens_per_s},
                                 {"lr", metrics.lr},
                                 {"scale", metrics.scale},
                                 {"grad_norm", metrics.grad_norm},
                                 {"skipped", metrics.skipped},
                                 {"forward_ms", metrics.phases.forward_ms},
                                 {"backward_ms", metrics.phases.backward_ms},
                                 {"update_ms", metrics.phases.update_ms},
                                 {"memory_bytes", metrics.phases.memory_bytes}};
  if (metrics.val_loss) line["val_loss"] = *metrics.val_loss;
  if (!(file_ << line.dump() << '\n' << std::flush)) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot write \"" + path_.string() + "\"");
  }
}

void Report::show(const Metrics& metrics) {
  const double elapsed =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  const double share_done = static_cast<double>(metrics.step) / static_cast<double>(total_steps_);
  std::string text =
      fmt::format("step {}/{}  loss {:.3f}  scale {:g}  {:.0f} tokens/s", metrics.step,
                  total_steps_, metrics.loss, metrics.scale, metrics.tokens_per_s);
  text += metrics.val_loss
              ? fmt::format("  val {:.4f}", *metrics.val_loss)
              : "  " +
                    clock_time(elapsed * static_cast<double>(total_steps_ - metrics.step) /
                               static_cast<double>(metrics.step - first_step_)) +
                    " left";

  bar_open_ = on_terminal_ && !metrics.val_loss;
  if (on_terminal_) std::cout << "\r\x1b[K";
  if (bar_open_) {
    std::cout << with_bar(text, share_done);
  } else if (metrics.val_loss || elapsed - last_shown_s_ >= kSecondsBetweenLines) {
    std::cout << text << '\n';
    last_shown_s_ = elapsed;
  }
  std::cout << std::flush;
}

}  // namespace gpt
