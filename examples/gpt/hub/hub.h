// Models by name, in the cache of Hugging Face's own client and under its environment variables.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace gpt {

/// `source` itself if it is a folder, or else the cache's copy of the model of that name, which is
/// downloaded if need be. A model that is in the cache is used without asking the server.
std::filesystem::path find_model(const std::string& source,
                                 const std::optional<std::string>& revision = std::nullopt);

}  // namespace gpt
