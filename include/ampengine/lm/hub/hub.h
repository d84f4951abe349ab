// Models by name, in the cache of Hugging Face's own client and under its environment variables.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "ampengine/lm/base/progress.h"

namespace ampengine::lm {

struct HubOptions {
  std::optional<std::string> revision = std::nullopt;  ///< A branch, tag or commit. Unset: main.
  OnProgress on_progress = nullptr;                    ///< Of each file that is downloaded.
};

/// `source` itself if it is a folder, or else the cache's copy of the model or adapter of that
/// name, which is downloaded if need be.
std::filesystem::path find_model(const std::string& source, const HubOptions& options = {});

}  // namespace ampengine::lm
