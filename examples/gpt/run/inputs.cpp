#include "run/inputs.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "text/text.h"

namespace gpt {
namespace {

/// A saved adapter goes on training as it is.
std::optional<LoraShape> lora_for(const Settings& settings, const SavedModel& saved) {
  if (!saved.adapter_folder) {
    if (!settings.lora_rank) return std::nullopt;
    const std::int64_t rank = *settings.lora_rank;
    return LoraShape{.rank = rank, .alpha = settings.lora_alpha.value_or(2 * rank)};
  }
  if (saved.adapter.dropout != 0) {
    throw std::invalid_argument(
        "the adapter has a lora_dropout, which training here lacks; set it to 0 in its config");
  }
  const LoraShape& lora = saved.adapter.lora;
  if (settings.lora_rank == lora.rank && settings.lora_alpha.value_or(lora.alpha) == lora.alpha)
    return lora;
  throw std::invalid_argument(
      fmt::format("--init-from names an adapter; to train it further give --lora {} --lora-alpha "
                  "{}, or start from its merged model",
                  lora.rank, lora.alpha));
}

RunFolder::Identity identity_of(const Settings& settings, const Inputs& inputs) {
  const Preset& preset = settings.preset;
  RunFolder::Identity identity = {
      {"--data", inputs.corpus.identity},
      {"--init-from", printable(settings.init_from.value_or("not given"))},
      {"--tokens", inputs.tokenizer->unit()},
      {"--preset", preset.name},
      {"--optimizer", settings.optimizer},
      {"--batch", std::to_string(preset.batch)},
      {"--context", std::to_string(inputs.context)},
      {"--lr", fmt::format("{}", preset.lr)},
      {"--dropout", fmt::format("{}", inputs.shape.dropout)},
      {"--seed", std::to_string(settings.seed)}};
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

Inputs read_inputs(const Settings& settings, bool quiet) {
  const Preset& preset = settings.preset;
  // The first release read every file as text, and its runs go on so.
  const bool was_text =
      settings.resume &&
      RunFolder::identity_in(output_folder(settings, /*unused=*/false))["--data"].starts_with(
          kTextIdentity);
  const DataFiles files(
      settings.data,
      {.any_bytes = settings.by_bytes || was_text, .any_text = was_text, .quiet = quiet});
  Inputs inputs{.shape = preset.shape};
  Shape& shape = inputs.shape;
  if (settings.init_from) {
    SavedModel& saved = inputs.start.emplace(*settings.init_from, settings.revision);
    saved.shape.dropout = settings.dropout.value_or(std::max(saved.shape.dropout, shape.dropout));
    shape = saved.shape;
    inputs.lora = lora_for(settings, saved);
    inputs.tokenizer = saved.tokenizer;
    inputs.chat = saved.chat;
  } else {
    inputs.tokenizer = tokenizer_for(files, inputs.chat, settings.by_bytes);
    shape.vocabulary = std::max(shape.vocabulary, inputs.tokenizer->size());
    shape.context = settings.context.value_or(shape.context);
  }
  inputs.context = settings.context.value_or(std::min(preset.shape.context, shape.context));
  if (inputs.context > shape.context) {
    throw std::invalid_argument(fmt::format("--context is {}, but the model has only {} positions",
                                            inputs.context, shape.context));
  }
  inputs.corpus =
      read_corpus(files, *inputs.tokenizer, inputs.chat, inputs.context, shape.vocabulary);
  inputs.identity = identity_of(settings, inputs);
  return inputs;
}

}  // namespace gpt
