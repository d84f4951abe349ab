// What a model's folder holds beside its weights and tokenizer, as Hugging Face lays it out.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "model/shape.h"

namespace gpt {

/// Throws unless it is a GPT-2 or a Llama that this example computes exactly.
Shape read_config(const std::filesystem::path& folder);
/// A model that was loaded from `source` keeps that folder's other settings.
void write_config(const std::filesystem::path& folder, const Shape& shape,
                  const std::optional<std::filesystem::path>& source);

/// model.safetensors, or the shards that its index names. They need not exist.
std::vector<std::filesystem::path> weight_files(const std::filesystem::path& folder);

/// PEFT's adapter_config.json.
struct AdapterConfig {
  std::string base;  ///< A model's name or folder.
  std::optional<std::string> revision;
  LoraShape lora;
  double dropout = 0;
};
/// Throws unless it is a plain LoRA adapter.
AdapterConfig read_adapter_config(const std::filesystem::path& folder);
void write_adapter_config(const std::filesystem::path& folder, const AdapterConfig& adapter,
                          const Shape& shape);

}  // namespace gpt
