// A model's folder as Hugging Face lays it out: config.json, model.safetensors and a tokenizer.
#pragma once

#include <filesystem>
#include <string>

#include "run/presets.h"

namespace gpt {

inline constexpr const char* kWeightsFile = "model.safetensors";

/// `source` itself if it is a folder, or else the cache's copy of the model of that name, which is
/// downloaded if need be.
std::filesystem::path find_model(const std::string& source);

/// Throws unless it is a GPT-2 that this example computes exactly. The dropout is not read.
Shape read_config(const std::filesystem::path& folder);
void write_config(const std::filesystem::path& folder, const Shape& shape);

}  // namespace gpt
