#include <c10/util/Exception.h>

#include <algorithm>
#include <exception>
#include <iostream>
#include <string>

#include "ampengine/base/logging.h"
#include "commands.h"
#include "run/launcher.h"

namespace {

int fail(std::string line) {
  std::ranges::replace_if(
      line, [](unsigned char c) { return c < ' '; }, ' ');  // it may quote a file name or a flag
  std::cerr << "gpt: " + line + '\n';
  return 1;
}

/// What the user asked for, such as a download, goes to standard output.
void print_message(ampengine::LogLevel level, const std::string& text) {
  if (level == ampengine::LogLevel::kInfo) std::cout << text << '\n' << std::flush;
  if (level > ampengine::LogLevel::kInfo) std::cerr << "gpt: " + text + '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::optional<gpt::Settings> settings = gpt::parse_flags(argc, argv);
    if (!settings) return 0;
    ampengine::set_logger(print_message);
    if (settings->prompt) {
      gpt::answer_prompt(*settings);
      return 0;
    }
    if (settings->nproc > 1 && !gpt::is_rank()) return gpt::launch_ranks(settings->nproc, argv);
    const int stop = gpt::train(*settings);
    return stop != 0 ? 128 + stop : 0;  // as a shell reports a signal
  } catch (const c10::Error& error) {
    return fail(error.what_without_backtrace());
  } catch (const ampengine::lm::UnknownColumns& error) {
    return fail(std::string(error.what()) + "; --columns names others");
  } catch (const std::exception& error) {
    return fail(error.what());
  }
}
