#pragma once

#include <memory>
#include <optional>

#include "data/corpus.h"
#include "model/saved_model.h"
#include "run/run_folder.h"
#include "run/settings.h"

namespace gpt {

/// What a training run reads, checked before it writes anything.
struct Inputs {
  std::optional<SavedModel> start = {};  ///< Has the first weights.
  Shape shape = {};
  std::optional<LoraShape> lora = {};
  std::int64_t context = 0;  ///< Of the training sequences: at most the shape's.
  std::shared_ptr<const Tokenizer> tokenizer = {};
  ChatFormat chat = {};
  Corpus corpus = {};
  RunFolder::Identity identity = {};
};

/// `quiet` turns the progress bar off.
Inputs read_inputs(const Settings& settings, bool quiet);

}  // namespace gpt
