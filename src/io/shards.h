#pragma once

#include <filesystem>
#include <vector>

namespace ampengine::io {

/// For a Hugging Face folder or its model.safetensors.index.json, the files that hold the weights.
/// For any other path, that path.
std::vector<std::filesystem::path> shards_of(const std::filesystem::path& path);

}  // namespace ampengine::io
