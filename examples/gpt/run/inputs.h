#pragma once

#include <optional>

#include "ampengine/lm/data/corpus.h"
#include "ampengine/lm/model/saved_model.h"
#include "run/run_folder.h"
#include "run/settings.h"

namespace gpt {

/// As `lm::SavedModel`, but it also refuses a run's adapter whose base weights have changed.
lm::SavedModel open_model(const std::string& source, const Settings& settings,
                          bool as_undated_run = false);

/// The date that chat templates write in this run, as the number YYYYMMDD. It is 0 for a run whose
/// folder has none, which goes on reading its data as it did.
std::int64_t date_of_run(const Settings& settings);

/// What a training run reads, checked before it writes anything.
struct Inputs {
  std::optional<lm::SavedModel> start = {};  ///< Has the first weights.
  lm::Shape shape = {};
  std::optional<lm::LoraShape> lora = {};
  lm::Corpus corpus = {};
  std::int64_t steps = 0;  ///< From `--epochs`, or else the preset's.
  RunFolder::Identity identity = {};
};

/// `quiet` turns the progress bar off.
Inputs read_inputs(const Settings& settings, std::int64_t date, bool quiet);

/// Whole lines about the data, for the user.
std::string remarks_on(const lm::Corpus& corpus);

}  // namespace gpt
