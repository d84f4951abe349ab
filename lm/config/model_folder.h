// What a model's folder holds beside its weights and tokenizer, as Hugging Face lays it out.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "ampengine/lm/config/shape.h"

namespace ampengine::lm {

/// Throws unless it is a model that the library computes exactly.
Shape read_config(const std::filesystem::path& folder, bool as_undated_run = false);
/// A model that was loaded from `source` keeps that folder's other settings.
void write_config(const std::filesystem::path& folder, const Shape& shape,
                  const std::optional<std::filesystem::path>& source);

/// The tokens at which transformers stops generating with the folder's model. There may be none.
std::vector<std::int32_t> read_stop_tokens(const std::filesystem::path& folder);
/// Writes generation_config.json, with the other settings of `source`, and brings a config.json in
/// the folder in line.
void write_stop_tokens(const std::filesystem::path& folder, const std::vector<std::int32_t>& stops,
                       const std::optional<std::filesystem::path>& source);

/// model.safetensors, or the shards that its index names. They need not exist.
std::vector<std::filesystem::path> weight_files(const std::filesystem::path& folder);

/// Throws unless it is a plain LoRA adapter.
AdapterConfig read_adapter_config(const std::filesystem::path& folder);
void write_adapter_config(const std::filesystem::path& folder, const AdapterConfig& adapter,
                          const Shape& shape);

}  // namespace ampengine::lm
