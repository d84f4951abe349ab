#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "ampengine/lm/base/progress.h"

namespace ampengine::lm {

struct Download {
  std::string url;
  std::string token;  ///< Unless empty, it is sent to the first host alone.
  /// What it holds already is taken to be the start, and only the rest is asked for.
  std::filesystem::path file;
  OnProgress on_progress;
};

/// Returns the commit that the server names, which may be empty, or nothing if it has no such
/// file. A broken transfer or a busy server is tried again, up to five times without progress.
std::optional<std::string> download(const Download& request);

}  // namespace ampengine::lm
