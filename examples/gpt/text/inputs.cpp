#include "text/inputs.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "model/model_folder.h"
#include "text/text.h"

namespace gpt {
namespace {

/// FNV-1a.
std::uint64_t fingerprint(const std::string& text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

}  // namespace

SavedModel::SavedModel(const std::filesystem::path& path)
    : folder(path), shape(read_config(path)), tokenizer(load_tokenizer(path)) {
  // Checked before a model of that size is made. A weight takes at least a byte.
  std::error_code absent;
  const auto weights = static_cast<std::uintmax_t>(
      (12 * shape.layers * shape.width + shape.vocabulary + shape.context) * shape.width);
  if (weights > std::filesystem::file_size(path / kWeightsFile, absent)) {
    throw std::runtime_error(in_quotes(path / kWeightsFile) +
                             " is too small for the model in its config.json");
  }
  if (tokenizer->size() > 0 && tokenizer->size() <= shape.vocabulary) return;
  throw std::runtime_error(fmt::format("the tokenizer in {} has {} tokens, and the model {}",
                                       in_quotes(path), tokenizer->size(), shape.vocabulary));
}

Inputs read_inputs(const Settings& settings) {
  const Preset& preset = settings.preset;
  const std::string text =
      settings.data ? read_text(*settings.data) : read_project(GPT_PROJECT_FOLDER);
  std::optional<std::filesystem::path> start;
  std::shared_ptr<const Tokenizer> tokenizer;
  Shape shape = preset.shape;
  if (settings.init_from) {
    const SavedModel saved(find_model(*settings.init_from));
    start = saved.folder;
    tokenizer = saved.tokenizer;
    shape = saved.shape;
    shape.dropout = preset.shape.dropout;
  } else {
    tokenizer = tokenizer_for(text, settings.by_bytes);
    shape.vocabulary = std::max(shape.vocabulary, tokenizer->size());
    shape.context = settings.context.value_or(shape.context);
  }
  const std::int64_t context =
      settings.context.value_or(std::min(preset.shape.context, shape.context));
  if (context > shape.context) {
    throw std::invalid_argument(fmt::format("--context is {}, but the model has only {} positions",
                                            context, shape.context));
  }
  return {.start = start,
          .shape = shape,
          .context = context,
          .tokenizer = tokenizer,
          .corpus = Corpus(text, *tokenizer, context),
          .identity = {{"--data", fmt::format("a text of {} bytes with hash {:016x}", text.size(),
                                              fingerprint(text))},
                       {"--init-from", printable(settings.init_from.value_or("not given"))},
                       {"--tokens", tokenizer->unit()},
                       {"--preset", preset.name},
                       {"--optimizer", settings.optimizer},
                       {"--batch", std::to_string(preset.batch)},
                       {"--context", std::to_string(context)},
                       {"--lr", fmt::format("{}", preset.lr)},
                       {"--dropout", fmt::format("{}", shape.dropout)},
                       {"--seed", std::to_string(settings.seed)}}};
}

}  // namespace gpt
