#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "run/run_folder.h"
#include "run/settings.h"
#include "text/corpus.h"

namespace gpt {

/// A saved model, without its weights.
struct SavedModel {
  explicit SavedModel(const std::filesystem::path& path);

  std::filesystem::path folder;
  Shape shape;
  std::shared_ptr<const Tokenizer> tokenizer;
};

/// What a training run reads, checked before it writes anything.
struct Inputs {
  std::optional<std::filesystem::path> start;  ///< The folder with the first weights.
  Shape shape;
  std::int64_t context;  ///< Of the training sequences: at most the shape's.
  std::shared_ptr<const Tokenizer> tokenizer;
  Corpus corpus;
  RunFolder::Identity identity;
};

Inputs read_inputs(const Settings& settings);

}  // namespace gpt
