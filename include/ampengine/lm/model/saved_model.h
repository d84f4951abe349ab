#pragma once

#include <filesystem>
#include <optional>

#include "ampengine/lm/chat/chat_format.h"
#include "ampengine/lm/config/shape.h"
#include "ampengine/lm/hub/hub.h"

namespace ampengine::lm {

/// A saved model, or an adapter and its base model, without the weights.
struct SavedModel {
  /// `source` is a folder or a model's name. Throws for a model that the library cannot compute.
  /// For `as_undated_run`, see `DataOptions`.
  explicit SavedModel(const std::string& source, const HubOptions& options = {},
                      bool as_undated_run = false);

  /// What tells these base weights from any others. It reads them all.
  [[nodiscard]] std::string weights_hash() const;

  std::optional<std::filesystem::path> adapter_folder;
  /// Its `base` names `folder` even where there is no adapter.
  AdapterConfig adapter;
  std::filesystem::path folder;
  Shape shape;
  TextFormat text;
};

}  // namespace ampengine::lm
