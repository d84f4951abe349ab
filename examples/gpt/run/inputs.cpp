#include "run/inputs.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "run/progress.h"

namespace gpt {
namespace {

namespace fs = std::filesystem;

// Keys of run.json that are no flags.
constexpr const char* kBaseWeightsKey = "the hash of the base weights";
constexpr const char* kDateKey = "the date";

std::vector<fs::path> project_files(const fs::path& root) {
  std::vector<fs::path> files;
  for (const char* folder : {"docs", "examples", "include", "src"}) {
    if (!fs::is_directory(root / folder)) {
      throw std::runtime_error("the project's sources are no longer in " + lm::in_quotes(root) +
                               "; give a text with --data FILE");
    }
    for (const fs::path& file : lm::files_under(root / folder)) {
      const fs::path type = file.extension();
      if (type == ".md" || type == ".h" || type == ".cpp" || type == ".cu") files.push_back(file);
    }
  }
  return files;
}

/// That of the run to resume. Empty if there is none.
RunFolder::Identity earlier_identity(const Settings& settings) {
  return settings.resume ? RunFolder::identity_in(output_folder(settings, /*unused=*/false))
                         : RunFolder::Identity();
}

std::string written(std::int64_t date) {
  return fmt::format("{}-{:02}-{:02}", date / 10000, date / 100 % 100, date % 100);
}

/// A saved adapter goes on training as it is.
std::optional<lm::LoraShape> lora_for(const Settings& settings, const lm::SavedModel& saved) {
  if (!saved.adapter_folder) {
    if (!settings.lora_rank) return std::nullopt;
    const std::int64_t rank = *settings.lora_rank;
    return lm::LoraShape{.rank = rank, .alpha = settings.lora_alpha.value_or(2 * rank)};
  }
  const lm::LoraShape& lora = saved.adapter.lora;
  if (settings.lora_rank == lora.rank && settings.lora_alpha.value_or(lora.alpha) == lora.alpha)
    return lora;
  throw std::invalid_argument(
      fmt::format("--init-from names an adapter; to train it further give --lora {} --lora-alpha "
                  "{}, or start from its merged model",
                  lora.rank, lora.alpha));
}

RunFolder::Identity identity_of(const Settings& settings, const Inputs& inputs, std::int64_t date) {
  const Preset& preset = settings.preset;
  RunFolder::Identity identity = {
      {"--data", inputs.corpus.identity},
      {"--init-from", lm::printable(settings.init_from.value_or("not given"))},
      {"--tokens", inputs.corpus.text.tokenizer->unit()},
      {"--preset", preset.name},
      {"--optimizer", settings.optimizer},
      {"--batch", std::to_string(preset.batch)},
      {"--context", std::to_string(inputs.corpus.training.context)},
      {"--lr", fmt::format("{}", preset.lr)},
      {"--dropout", fmt::format("{}", inputs.shape.dropout)},
      {"--seed", std::to_string(settings.seed)}};
  if (date != 0) identity[kDateKey] = written(date);
  if (settings.val_data) identity["--val-data"] = "given";  // all of --data then trains
  // It changes the recipe, which then has no clipping.
  if (settings.update_in_backward) identity["--update-in-backward"] = "given";
  if (settings.base_bits) identity["--base-bits"] = std::to_string(*settings.base_bits);
  if (settings.revision) identity["--revision"] = *settings.revision;
  if (inputs.lora && inputs.start) {
    identity["--lora"] = std::to_string(inputs.lora->rank);
    identity["--lora-alpha"] = fmt::format("{}", inputs.lora->alpha);
    // The checkpoints do not hold the base model, so it must not change.
    identity[kBaseWeightsKey] = inputs.start->weights_hash();
  }
  return identity;
}

}  // namespace

lm::SavedModel open_model(const std::string& source, const Settings& settings,
                          bool as_undated_run) {
  Progress progress("fetching");
  lm::SavedModel saved(source, {.revision = settings.revision, .on_progress = progress.callback()},
                       as_undated_run);
  if (const auto& folder = saved.adapter_folder) {
    const std::string trained_on = RunFolder::identity_in(*folder)[kBaseWeightsKey];
    if (!trained_on.empty() && trained_on != saved.weights_hash()) {
      throw std::runtime_error("the adapter in " + lm::in_quotes(*folder) +
                               " was trained on other weights than are now in " +
                               lm::in_quotes(saved.folder));
    }
  }
  return saved;
}

std::int64_t date_of_run(const Settings& settings) {
  RunFolder::Identity earlier = earlier_identity(settings);
  std::string date = earlier.empty() ? lm::today() : earlier[kDateKey];
  std::erase(date, '-');
  return std::strtoll(date.c_str(), nullptr, 10);
}

Inputs read_inputs(const Settings& settings, std::int64_t date, bool quiet) {
  const Preset& preset = settings.preset;
  Inputs inputs{.shape = preset.shape};
  lm::Shape& shape = inputs.shape;
  lm::TextFormat text;
  if (settings.init_from) {
    lm::SavedModel& saved =
        inputs.start.emplace(open_model(*settings.init_from, settings, date == 0));
    saved.shape.dropout = settings.dropout.value_or(std::max(saved.shape.dropout, shape.dropout));
    shape = saved.shape;
    inputs.lora = lora_for(settings, saved);
    text = saved.text;
    if (text.chat) text.chat->date = written(date);
  } else {
    shape.context = settings.context.value_or(shape.context);
  }
  const std::int64_t context =
      settings.context.value_or(std::min(preset.shape.context, shape.context));
  if (context > shape.context) {
    throw std::invalid_argument(fmt::format("--context is {}, but the model has only {} positions",
                                            context, shape.context));
  }
  // A run that began with a file as running text goes on so, whatever the file is now taken for.
  const std::string earlier_data = earlier_identity(settings)["--data"];
  Progress progress(quiet ? "" : "reading ");
  const auto read = [&] {
    inputs.corpus = lm::read_corpus(
        settings.data ? std::vector{*settings.data} : project_files(GPT_PROJECT_FOLDER), text,
        {.context = context,
         .validation = settings.val_data,
         .columns = settings.columns,
         .trains_whole_model = !inputs.lora,
         .vocabulary = shape.vocabulary,
         .by_bytes = settings.by_bytes,
         .as_text = earlier_data.starts_with(lm::kTextIdentity) || !settings.data,
         .as_undated_run = date == 0,
         .on_progress = progress.callback()});
  };
  read();
  if (date == 0 && text.chat && inputs.corpus.identity != earlier_data) {
    text.chat.reset();  // the run may have begun when the cache lacked the model's template
    read();
  }
  shape.vocabulary = std::max(shape.vocabulary, inputs.corpus.text.tokenizer->size());
  const auto rows = static_cast<double>(inputs.corpus.training.rows());
  inputs.steps =
      settings.epochs
          ? std::llround(std::ceil(*settings.epochs * rows / static_cast<double>(preset.batch)))
          : preset.steps;
  inputs.identity = identity_of(settings, inputs, date);
  return inputs;
}

std::string remarks_on(const lm::Corpus& corpus) {
  if (!corpus.training.packed) return "";
  std::string remarks = fmt::format(
      "samples  {}, with {} {} that count in the loss; {} packed sequences train\n", corpus.samples,
      corpus.counted, corpus.text.tokenizer->unit(), corpus.training.rows());
  if (corpus.cut_samples > 0) {
    remarks += fmt::format("note     samples longer than --context {} were cut into pieces: {}\n",
                           corpus.training.context, corpus.cut_samples);
  }
  if (corpus.text.chat && corpus.text.chat->is_taught())
    remarks += "note     the model has no chat format, and is taught ChatML\n";
  if (corpus.validation.tokens.bytes == corpus.training.tokens.bytes)
    remarks += "note     too few samples to keep one back, so val is the training samples' loss\n";
  return remarks;
}

}  // namespace gpt
