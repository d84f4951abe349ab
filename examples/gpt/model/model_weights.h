// Weights and adapters, under the names and in the layouts of transformers and PEFT.
#pragma once

#include <filesystem>
#include <optional>

#include "model/model.h"
#include "model/saved_model.h"

namespace gpt {

/// On the CPU, with its adapter if it has one. With `frozen_as`, the model's own weights do not
/// train, and its matrices have that type or, with `bits`, are quantized as they are read.
Model load_model(const SavedModel& saved, std::optional<torch::Dtype> frozen_as = std::nullopt,
                 std::optional<int> bits = std::nullopt);

void save_model(const std::filesystem::path& folder, const LanguageModel& net);
void save_adapter(const std::filesystem::path& folder, const LanguageModel& net);
/// The base model as it is stored, in fp32, with the adapters of `tuned` added to its weights.
Model merged_model(SavedModel saved, const LanguageModel& tuned);

}  // namespace gpt
