// Loads and saves models and adapters, under the names and in the layouts of transformers and PEFT.
#pragma once

#include <filesystem>
#include <optional>

#include "ampengine/lm/model/model.h"
#include "ampengine/lm/model/saved_model.h"

namespace ampengine::lm {

struct LoadOptions {
  /// If set, the model's own weights do not train, and its matrices have this type.
  std::optional<torch::Dtype> frozen_as = std::nullopt;
  /// 8 or 4: they do not train either, and the matrices are quantized as they are read.
  std::optional<int> bits = std::nullopt;
};

/// On the CPU, with its adapter if it has one.
Model load_model(const SavedModel& saved, const LoadOptions& options = {});

/// Writes a folder that transformers loads. `base` is what the model was loaded from, or null. The
/// weights are written last.
void save_model(const std::filesystem::path& folder, const LanguageModel& net,
                const TextFormat& text, const SavedModel* base);
/// Writes a folder that PEFT loads.
void save_adapter(const std::filesystem::path& folder, const LanguageModel& net,
                  const TextFormat& text, const SavedModel& base);
/// The base model as it is stored, in fp32, with the adapters of `tuned` added to its weights.
Model merged_model(SavedModel base, const LanguageModel& tuned);

}  // namespace ampengine::lm
