#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "chat/chat_format.h"
#include "model/model_folder.h"
#include "text/tokenizer.h"

namespace gpt {

/// Under this name a LoRA run's identity has `SavedModel::weights_hash`.
inline constexpr const char* kBaseWeightsKey = "the hash of the base weights";

/// A saved model, or an adapter and its base model, without the weights.
struct SavedModel {
  /// `source` is a folder or a model's name.
  explicit SavedModel(const std::string& source,
                      const std::optional<std::string>& revision = std::nullopt);

  /// What tells these base weights from any others.
  [[nodiscard]] std::string weights_hash() const;

  std::optional<std::filesystem::path> adapter_folder;
  /// Its `base` names `folder` even where there is no adapter.
  AdapterConfig adapter;
  std::filesystem::path folder;
  Shape shape;
  std::shared_ptr<const Tokenizer> tokenizer;
  ChatFormat chat;
};

}  // namespace gpt
