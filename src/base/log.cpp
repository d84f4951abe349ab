// The library's only user of spdlog. It is compiled without LibTorch's include folder, which holds
// another version of fmt.
#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <sstream>
#include <utility>

namespace ampengine {
namespace {

std::atomic<int> own_rank = 0;

void print(LogLevel level, const std::string& text) {
  // Kept out of spdlog's registry, which belongs to the host program.
  static auto& printer = *new spdlog::logger([] {
    spdlog::logger made("ampengine", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    made.set_pattern("[%n %^%l%$, rank %v");
    made.set_level(spdlog::level::info);
    return made;
  }());
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);)
    printer.log(kLevels.at(static_cast<std::size_t>(level)), "{}] {}", own_rank.load(), line);
}

struct Destination {
  std::mutex mutex;
  Logger logger = print;
};

Destination& destination() {
  static auto* instance = new Destination;  // never destroyed: a global's destructor may log
  return *instance;
}

}  // namespace

// All else in this file is hidden, so that a host program's own spdlog cannot replace ours.
__attribute__((visibility("default"))) void set_logger(Logger logger) {
  const std::scoped_lock lock(destination().mutex);
  destination().logger = logger ? std::move(logger) : Logger(print);
}

void detail::set_log_rank(int rank) { own_rank = rank; }

__attribute__((visibility("default"))) void detail::log(LogLevel level, const std::string& text) {
  std::unique_lock lock(destination().mutex);
  const Logger logger = destination().logger;
  lock.unlock();  // the logger may call back into the library
  logger(level, text);
}

}  // namespace ampengine
