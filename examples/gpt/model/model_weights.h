// model.safetensors, under the names and in the layout that transformers uses for GPT-2.
#pragma once

#include <filesystem>

#include "model/model.h"

namespace gpt {

void save_model(const std::filesystem::path& folder, const GptImpl& net);
void load_model(const std::filesystem::path& folder, GptImpl& net);

}  // namespace gpt
